"""Validation and conversion of the NumPy frames that a ``Restorer`` takes and returns."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from realatm.errors import InputError
from realatm.media.frame import validate_size


class InputFrame(NamedTuple):
    """A frame array, ``(H, W)`` or ``(H, W, C)``, whose color channels can be extracted and replaced."""

    array: np.ndarray

    @classmethod
    def from_array(cls, frame: np.ndarray) -> InputFrame:
        """Return a validated copy of ``frame``, since a camera driver may reuse the original buffer.

        ``frame`` must be ``(H, W)`` or ``(H, W, 1 to 4)``: uint8, uint16, or float in about [0, 1].
        """
        array = np.array(frame, order="C")
        if array.ndim not in (2, 3) or not array.size or np.atleast_3d(array).shape[2] > 4:
            raise InputError(f"a frame must be (H, W) or (H, W, C) with 1 to 4 channels, not {array.shape}")
        validate_size(array.shape[1], array.shape[0], "the frame")
        if array.dtype.kind == "f":
            if not (array.min() > -0.5 and array.max() < 1.5):
                raise InputError(
                    f"a float frame must be finite and in [0, 1], but its range is [{array.min():g}, {array.max():g}]; "
                    "scale it, or pass uint8 or uint16"
                )
        elif array.dtype.name not in ("uint8", "uint16"):
            raise InputError(f"a frame must be uint8, uint16 or float, not {array.dtype}")
        return cls(array)

    @property
    def pixels(self) -> Tensor:
        """The color channels, ``(H, W, 1 or 3)``, as uint8, uint16, or float32 in about [0, 1]."""
        array = np.atleast_3d(self.array)
        colors = array[..., : 1 if array.shape[2] < 3 else 3]
        return torch.from_numpy(colors.astype("f4" if array.dtype.kind == "f" else array.dtype.name, copy=False))

    def with_pixels(self, pixels: Tensor) -> np.ndarray:
        """Return ``pixels``, ``(H, W, 1 or 3)``, as an array with this frame's shape, dtype and alpha channel."""
        colors = pixels.numpy().astype(self.array.dtype, copy=False)
        alpha = np.atleast_3d(self.array)[..., colors.shape[2] :]
        return (np.dstack([colors, alpha]) if alpha.size else colors).reshape(self.array.shape)


@dataclass(frozen=True)
class _SpooledFrames:
    """An iterable over ``frame_count`` arrays that ``np.save`` wrote consecutively to ``file``.

    Each ``iter()`` rewinds ``file``, so only one iterator may be in use at a time.
    """

    file: IO[bytes]
    frame_count: int

    def __iter__(self) -> Iterator[np.ndarray]:
        self.file.seek(0)
        return (np.load(self.file) for _ in range(self.frame_count))


@contextmanager
def open_rereadable_frames(frames: Iterable[np.ndarray]) -> Iterator[Iterable[np.ndarray]]:
    """Yield ``frames`` as an iterable that supports several passes, spooling an iterator to a temporary file."""
    if not isinstance(frames, Iterator):
        yield frames
        return
    with tempfile.TemporaryFile() as file:
        frame_count = 0
        for frame in frames:
            np.save(file, InputFrame.from_array(frame).array)
            frame_count += 1
        yield _SpooledFrames(file, frame_count)


@dataclass(frozen=True)
class PixelSequence:
    """The color channels of the rereadable ``frames``, as tensors ``(H, W, 1 or 3)``.

    They are uint8, uint16, or float32 in about [0, 1]. Each ``iter()`` starts a new pass.
    """

    frames: Iterable[np.ndarray]

    def __iter__(self) -> Iterator[Tensor]:
        return (InputFrame.from_array(frame).pixels for frame in self.frames)
