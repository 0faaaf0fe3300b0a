"""Fusion of a batch of short training clips, on any device.

The clips must already be at the working scale and in the normalized value range, with no cuts, letterbox or overlays.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from realatm.fusion.analysis.working_geometry import WorkingGeometry
from realatm.fusion.constants import MIN_FRAME_COUNT, MIN_FRAME_SIZE, WARM_UP_FRAME_COUNT
from realatm.fusion.video.fixed_lag_smoother import FixedLagSmoother
from realatm.fusion.video.rendering import RenderedFrame
from realatm.networks.conditioning import ConditionedFrame
from realatm.registration.exposure import Exposure


def _convert_to_generator_input(rendered_frame: RenderedFrame, geometry: WorkingGeometry) -> Tensor:
    """Return the channels ``(B, 9, H, W)`` of ``rendered_frame``, in the input frame's exposure and without padding.

    ``networks.conditioning`` defines the channels, and ``geometry`` gives the padding.
    """
    conditioned_frame, exposure, _ = rendered_frame
    denormalized_frame = conditioned_frame._replace(
        fused_image=exposure.denormalize_image(conditioned_frame.fused_image),
        frame=exposure.denormalize_image(conditioned_frame.frame),
    )
    return geometry.crop_padding(denormalized_frame.to_channels())


@torch.inference_mode()
def fuse_batch(frames: Tensor, frame_indices: Collection[int], lookahead: int) -> dict[int, Tensor]:
    """Return the generator's input, ``(B, 9, H, W)``, keyed by each of ``frame_indices``. The camera is not stabilized.

    Args:
        frames: The clips, float32 RGB ``(frame_count, B, 3, H, W)`` in about [0, 1].
        frame_indices: The indices along the first axis of ``frames`` at which to render a result.
        lookahead: Number of later frames that contribute to each result.
    """
    if len(frames) < MIN_FRAME_COUNT or min(frames.shape[3:]) < MIN_FRAME_SIZE:
        return {index: ConditionedFrame.from_single_image(frames[index]).to_channels() for index in frame_indices}
    batch_size = frames.shape[1]
    geometry = WorkingGeometry.from_full_frame(frames[0, 0].permute(1, 2, 0), frames.device)
    validity_mask = geometry.build_validity_mask(None).repeat(batch_size, 1, 1, 1)
    identity_exposure = Exposure(frames.new_ones(batch_size, 1, 1, 1), frames.new_zeros(batch_size, 3, 1, 1))
    warm_up_frames = [geometry.pad_frame(frame) for frame in frames[:WARM_UP_FRAME_COUNT]]
    smoother = FixedLagSmoother(warm_up_frames, validity_mask, identity_exposure, "off", lookahead)
    remaining_frames, results = list(frames), {}
    for index in range(max(frame_indices) + 1):
        while remaining_frames and len(smoother) <= lookahead:
            smoother.push_frame(geometry.pad_frame(remaining_frames.pop(0)), validity_mask)
        renderer = smoother.pop_renderer()
        if index in frame_indices:
            results[index] = _convert_to_generator_input(renderer(), geometry)
    return results
