"""The nine input channels of a temporal generator. Model files and ONNX exports depend on their order and encoding.

- 0-2: the fused RGB image, in about [0, 1].
- 3: the effective frame count, encoded by :func:`encode_frame_count`.
- 4: ``log(TILT_GAIN * differential_tilt + LOG_TILT_OFFSET)``.
- 5: ``STD_GAIN`` times the standard deviation of the frames about the fused image.
- 6-8: the stabilized RGB input frame where the fused image may contain ghosting, and elsewhere the fused image.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from realatm.imaging import resize_image

CONDITIONED_CHANNEL_COUNT = 9
FUSED_CHANNELS = slice(0, 3)  # these also select the channels of an RGB-only input
FRAME_COUNT_CHANNEL = 3
COUNT_AND_TILT_CHANNELS = slice(3, 5)
STD_CHANNELS = slice(5, 6)
FRAME_CHANNELS = slice(6, 9)

MAX_ENCODED_FRAME_COUNT = 64  # about the largest number of fused frames that the generator was trained on
TILT_GAIN, STD_GAIN = 1.17, 0.8  # scale the channels to the ranges that existing model files were trained on
LOG_TILT_OFFSET = 0.1  # keeps the logarithm finite without turbulence
DEFAULT_DIFFERENTIAL_TILT = 1 / TILT_GAIN  # pixels; used when the turbulence cannot be measured


def encode_frame_count(frame_counts: Tensor) -> Tensor:
    """Return ``2 / sqrt(frame_counts) - 1``, which is 1 for a single frame and decreases as an average's noise does.

    The encoding is elementwise. Counts are clamped to [1, ``MAX_ENCODED_FRAME_COUNT``], so the result is in [-0.75, 1].
    """
    return 2 / frame_counts.clamp(1, MAX_ENCODED_FRAME_COUNT).sqrt() - 1


def decode_frame_count(encoded_counts: Tensor) -> Tensor:
    """Return the frame counts for ``encoded_counts`` in [-0.75, 1], inverting :func:`encode_frame_count`."""
    return (2 / (encoded_counts + 1)).square()


class ConditionedFrame(NamedTuple):
    """A fused image with its conditioning maps, which are ``(B, 1, h, w)`` at any resolution.

    Args:
        fused_image: The temporal average, RGB ``(B, 3, H, W)`` in about [0, 1].
        frame_counts: Effective number of frames in that average.
        tilt: Differential tilt of the turbulence, in pixels.
        variance: Mean squared difference of the frames from ``fused_image``.
        frame: The stabilized input frame where ghosting is possible, and elsewhere ``fused_image``, ``(B, 3, H, W)``.
    """

    fused_image: Tensor
    frame_counts: Tensor
    tilt: Tensor
    variance: Tensor
    frame: Tensor

    @classmethod
    def from_single_image(cls, image: Tensor, frame_count: float = 1.0) -> ConditionedFrame:
        """Return the conditioned frame of ``image`` ``(B, 3, H, W)``, an average of ``frame_count`` frames.

        ``image`` is RGB in about [0, 1]. The tilt is ``DEFAULT_DIFFERENTIAL_TILT`` and the variance is zero.
        """
        ones = image.new_ones(len(image), 1, 1, 1)
        return cls(image, ones * frame_count, ones * DEFAULT_DIFFERENTIAL_TILT, ones * 0, image)

    def to_channels(self) -> Tensor:
        """Return the generator's input, ``(B, 9, H, W)``, in the order that this module's docstring lists."""
        log_tilt = torch.log(TILT_GAIN * self.tilt + LOG_TILT_OFFSET)
        maps = encode_frame_count(self.frame_counts), log_tilt, STD_GAIN * self.variance.clamp(min=0).sqrt()
        resized_maps = (resize_image(values, self.fused_image.shape) for values in maps)
        return torch.cat([self.fused_image, *resized_maps, self.frame], 1)
