"""The read stage: passes a source's color samples to the later stages, and retains each frame's alpha and metadata."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from torch import Tensor

from realatm.media.frame import Frame
from realatm.pipeline.selection import FrameSource
from realatm.restoration.arrays import InputFrame
from realatm.restoration.concurrency import fork_items, prefetch_items
from realatm.tensors import planes_to_pixels

PREFETCH_FRAME_COUNT = 3  # frames buffered after the decoding thread, and before the encoding thread


def promote_to_16_bits(frame: Frame) -> Frame:
    """Return ``frame`` with at least 16 bits per sample, the bit depth of a still."""
    return frame.with_bit_depth(16) if frame.pixels.dtype == np.uint8 else frame


def replace_rgb(frame: Frame, image: Tensor) -> Frame:
    """Return ``frame`` with the colors of ``image``, RGB ``(1, 3, H, W)`` in [0, 1], in the frame's dtype."""
    input_frame = InputFrame.from_array(frame.pixels)
    return replace(frame, pixels=input_frame.with_pixels(planes_to_pixels(image, input_frame.pixels)))


def build_output_frame(input_frame: Frame, pixels: np.ndarray, compare: bool) -> Frame:
    """Return a frame of ``pixels``, ``(H, W, C)`` in the dtype of ``input_frame``, with that frame's metadata.

    With ``compare``, the result is twice as wide, with ``input_frame`` on the left.
    """
    result = replace(input_frame, pixels=pixels)
    return input_frame.concatenate_frame_horizontally(result) if compare else result


@dataclass(frozen=True)
class SourcePixels:
    """The pixel arrays ``(H, W, C)`` of a rereadable ``source``, in its dtype. Each ``iter()`` starts a new pass."""

    source: FrameSource

    def __iter__(self) -> Iterator[np.ndarray]:
        return (frame.pixels for frame in self.source)


def read_still_input(source: FrameSource) -> tuple[Frame, Iterable[np.ndarray]]:
    """Return the first frame of ``source``, whose metadata a still inherits, and an iterable of all frames' pixels.

    The pixels are ``(H, W, C)`` in the source's dtype. The iterable supports several passes unless ``source`` is a
    pipe.
    """
    frames = iter(source)
    first_frame = next(frames)
    if source.is_rereadable:
        return first_frame, SourcePixels(source)
    return first_frame, (frame.pixels for frame in chain([first_frame], frames))


class ClipReader:
    """Reads a clip once, and queues each frame until its result is available.

    For a file, decoding, restoration and the caller's encoding each run on a separate thread. A pipe may be a live
    camera, so it is processed on the caller's thread, without buffering.

    ``is_live`` is true for a pipe. ``frame_shape`` is the shape ``(H, W, C)`` of the first frame.
    """

    def __init__(self, source: FrameSource) -> None:
        self.is_live = not source.is_rereadable
        # Each frame holds only the validated copy of its pixels, since dozens of large frames may be queued.
        frames = (
            replace(frame, pixels=InputFrame.from_array(frame.pixels).array) for frame in self._prefetch_frames(source)
        )
        first_frame = next(frames)
        self.frame_shape = first_frame.pixels.shape
        self._unread_frames, self._queued_frames = fork_items(chain([first_frame], frames))

    def _prefetch_frames(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        """Return an iterator over ``frames``, which a background thread reads ahead unless the source is live."""
        return iter(frames) if self.is_live else prefetch_items(frames, PREFETCH_FRAME_COUNT)

    def read_pixels(self) -> Iterator[Tensor]:
        """Yield the color samples of each frame: ``(H, W, 1 or 3)``, as uint8, uint16, or float32 in [0, 1]."""
        return (InputFrame(frame.pixels).pixels for frame in self._unread_frames)

    def attach_metadata(self, results: Iterable[Tensor], compare: bool) -> Iterator[Frame]:
        """Yield each of ``results`` as a frame with its input frame's metadata and alpha.

        A result is ``(H, W, 1 or 3)`` in the input's dtype. With ``compare``, the input frame is placed to its left.
        """

        def build_frame(result: Tensor) -> Frame:
            """Dequeue the next input frame, and return its output frame for ``result``, ``(H, W, 1 or 3)``."""
            frame = next(self._queued_frames)
            return build_output_frame(frame, InputFrame(frame.pixels).with_pixels(result), compare)

        return self._prefetch_frames(map(build_frame, results))
