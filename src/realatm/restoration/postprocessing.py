"""Applies the generator to one fused frame, single image or stack."""

from dataclasses import dataclass

import torch
from torch import Tensor

from realatm.fusion.analysis.working_geometry import downsample_antialiased
from realatm.fusion.composition import composite_overlays_and_letterbox
from realatm.fusion.stacking.stacker import Stack
from realatm.imaging import resize_image
from realatm.networks.conditioning import FUSED_CHANNELS, ConditionedFrame
from realatm.restoration.inference import InferenceRunner
from realatm.tensors import pixels_to_planes, planes_to_pixels

WATER_SHARPENING_FRACTION = 0.3  # scales the residual of a stack seen through water, which causes little blur
SELF_ENSEMBLE_ROTATION_COUNT = 4  # multiples of 90 degrees, for test-time augmentation


@torch.inference_mode()
def compose_stack(image: Tensor, stack: Stack) -> Tensor:
    """Return ``image`` as an output frame, with the exposure, overlays and letterbox of the input of ``stack``.

    The result is float RGB ``(1, 3, H, W)`` in about [0, 1].
    ``image`` is the active area of ``stack`` in normalized intensity, ``(1, 3, *stack.geometry.active_size)``.
    """
    denormalized_image = stack.exposure.denormalize_image(image)
    return composite_overlays_and_letterbox(denormalized_image, stack.reference_pixels, stack.geometry, stack.overlays)


@dataclass(frozen=True)
class PostProcessor:
    """Runs the generator of ``inference``, and scales its residual (output minus input) by ``amount``, from 0 to 2."""

    inference: InferenceRunner
    amount: float

    def sharpen_frame(self, channels: Tensor, use_float32: bool = False) -> Tensor:
        """Return the sharpened image of ``channels``, RGB ``(B, 3, H, W)`` in the same intensity range.

        Args:
            channels: The conditioned channels ``(B, 9, H, W)``. A single-frame generator also accepts ``(B, 3, H, W)``.
            use_float32: Whether to disable reduced precision.
        """
        image = channels[:, FUSED_CHANNELS]
        x_hat = self.inference(channels if self.inference.generator.temporal else image, use_float32)
        return x_hat if self.amount == 1 else image.lerp(x_hat, self.amount)

    @torch.inference_mode()
    def sharpen_single_frame(self, pixels: Tensor) -> Tensor:
        """Return ``pixels``, ``(H, W, 1 or 3)``, sharpened without fusion, as RGB ``(1, 3, H, W)`` in about [0, 1].

        ``pixels`` is uint8, uint16, or float32 in [0, 1]. Only uint8 is processed at reduced precision.
        """
        image = pixels_to_planes(pixels, self.inference.device)
        is_temporal = self.inference.generator.temporal
        channels = ConditionedFrame.from_single_image(image).to_channels() if is_temporal else image
        return self.sharpen_frame(channels, use_float32=pixels.dtype != torch.uint8)

    @torch.inference_mode()
    def restore_single_frame(self, pixels: Tensor) -> Tensor:
        """Return ``pixels``, ``(H, W, 1 or 3)``, sharpened without fusion, in the same shape and dtype.

        ``pixels`` is uint8, uint16, or float32 in [0, 1].
        """
        return planes_to_pixels(self.sharpen_single_frame(pixels), pixels)

    def _sharpen_with_self_ensemble(self, channels: Tensor) -> Tensor:
        """Return the mean sharpened image ``(B, 3, H, W)`` over four rotations of ``channels`` ``(B, 9, H, W)``.

        Both are in normalized intensity. Averaging attenuates detail that the generator hallucinates.
        """
        results = [
            self.sharpen_frame(channels.rot90(rotation, (2, 3)), use_float32=True).rot90(-rotation, (2, 3))
            for rotation in range(SELF_ENSEMBLE_ROTATION_COUNT)
        ]
        return torch.stack(results).mean(0)

    @torch.inference_mode()
    def sharpen_stack(self, stack: Stack) -> Tensor:
        """Return the sharpened active area of ``stack``, ``(1, 3, *active_size)``, in normalized intensity."""
        conditioned_frame, geometry = stack.conditioned, stack.geometry
        working_image = downsample_antialiased(conditioned_frame.fused_image, geometry.working_size)
        channels = conditioned_frame._replace(fused_image=working_image, frame=working_image).to_channels()
        # Only the residual is upsampled, which preserves detail that is finer than the working scale.
        residual = resize_image(
            self._sharpen_with_self_ensemble(channels) - working_image, geometry.active_size, "cubic"
        )
        return conditioned_frame.fused_image + residual * (
            WATER_SHARPENING_FRACTION if stack.has_water_distortion else 1
        )

    def process_stack(self, stack: Stack, sharpen: bool) -> Tensor:
        """Return ``stack`` as an output frame, RGB ``(1, 3, H, W)`` in about [0, 1], sharpened if ``sharpen``."""
        return compose_stack(self.sharpen_stack(stack) if sharpen else stack.conditioned.fused_image, stack)
