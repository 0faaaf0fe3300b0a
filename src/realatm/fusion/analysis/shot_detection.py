"""Detection of shot boundaries, duplicate frames and outlier frames."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from realatm.fusion.analysis.letterbox import detect_active_area
from realatm.fusion.constants import COARSE_DENOISE_SIGMA, MIN_FRAME_SIZE
from realatm.imaging import average_pool, blur_image, compute_luma, warp_by_flow
from realatm.registration.constants import (
    HIGHPASS_SIGMA,
    MAX_CONTRAST_RATIO,
    REGISTRATION_INPUT_STD,
    WIDE_SMOOTHING_SIGMA,
)
from realatm.registration.flow_fields import warp_image
from realatm.registration.optical_flow import MaskedImage, register_images
from realatm.registration.robust_statistics import EPSILON, compute_weighted_mean
from realatm.tensors import pixels_to_planes

MIN_LOCAL_NCC = 0.5  # normalized cross-correlation between consecutive frames of a shot
MIN_COARSE_NCC = 0.8  # the alternative to MIN_LOCAL_NCC, on strongly downsampled frames
MAX_DROPOUT_FRAMES = 3  # a longer run of non-matching frames is a cut
MAX_DUPLICATE_DIFFERENCE_RATIO = 0.2  # relative to the baseline frame difference
MAX_CODEC_NOISE_RATIO = 0.03  # a duplicate's difference, relative to the image's standard deviation
BASELINE_DIFFERENCE_DECAY = 0.9  # per re-encoded duplicate
THUMBNAIL_SIZE = 128  # approximate pixels along the shorter axis
COARSE_THUMBNAIL_SIZE = 24  # approximate pixels along the shorter axis, for the MIN_COARSE_NCC test


class FrameType(Enum):
    """A frame's relation to the preceding frames."""

    SHOT_START = auto()  # the first frame of the clip, or the first after a cut
    DISTINCT = auto()  # a new image of the same scene
    DUPLICATE = auto()  # a copy of the last distinct frame
    OUTLIER = auto()  # a dropout or a flash, after which the shot continues


@dataclass
class AnalyzedFrame:
    """A frame and its classification.

    Args:
        pixels: The input frame, ``(H, W, 1 or 3)``, as integers or as floats in [0, 1].
        thumbnail: The frame's downsampled luma, ``(1, 1, h, w)`` in [0, 1].
        frame_type: ``None`` while the classification depends on later frames.
    """

    pixels: Tensor
    thumbnail: Tensor
    frame_type: FrameType | None = None

    @property
    def is_distinct(self) -> bool:
        """Whether the frame is classified, and is neither a duplicate nor an outlier."""
        return self.frame_type in (FrameType.SHOT_START, FrameType.DISTINCT)


def _create_thumbnail(pixels: Tensor) -> Tensor:
    """Return the luma ``(1, 1, h, w)`` of ``pixels`` ``(H, W, C)``, downsampled to about ``THUMBNAIL_SIZE``.

    Pixel values are integers, or floats in [0, 1].
    """
    factor = max(min(pixels.shape[:2]) // THUMBNAIL_SIZE, 1)
    stride = max(factor // 2, 1)  # decimation saves time, and the remaining pooling reduces noise
    return average_pool(compute_luma(pixels_to_planes(pixels[::stride, ::stride])), factor // stride)


def _compute_local_ncc(first_luma: Tensor, second_luma: Tensor, validity_mask: Tensor | float = 1.0) -> float:
    """Return the mean local normalized cross-correlation of two luma images ``(1, 1, H, W)``.

    The result is in [-1, 1]. Textured regions have equal weight, and uniform regions have none. ``validity_mask`` is
    ``(1, 1, H/2, W/2)``, or a scalar.
    """
    pair = average_pool(torch.cat([first_luma, second_luma], 1), 2)
    a, b = (blur_image(pair, COARSE_DENOISE_SIGMA) - blur_image(pair, HIGHPASS_SIGMA)).split(1, 1)
    moments = blur_image(torch.cat([a * b, a * a, b * b], 1), WIDE_SMOOTHING_SIGMA)
    covariance, variance_a, variance_b = moments.split(1, 1)
    relative_variance = variance_a / (variance_a.mean() + EPSILON) + variance_b / (variance_b.mean() + EPSILON)
    correlation = covariance / (variance_a * variance_b + EPSILON**2).sqrt()
    return float(compute_weighted_mean(correlation, validity_mask * relative_variance.clamp(max=0.5)))


def _crop_letterbox(*thumbnails: Tensor) -> list[Tensor]:
    """Return ``thumbnails``, each ``(1, 1, h, w)``, without the letterbox and pillarbox bars that they share.

    The bars would make unrelated scenes correlate. One more line is cropped at each bar, because downsampling has
    blended that line with the bar.
    """
    active_area = detect_active_area([thumbnail[0].permute(1, 2, 0) for thumbnail in thumbnails])
    rows, columns = (
        slice(active_range.start + (active_range.start > 0), active_range.stop - (active_range.stop < size))
        for active_range, size in zip(active_area, thumbnails[0].shape[2:], strict=True)
    )
    return [thumbnail[..., rows, columns].contiguous() for thumbnail in thumbnails]


def is_same_scene(first_frame: AnalyzedFrame, second_frame: AnalyzedFrame) -> bool:
    """Return whether two frames show the same scene, by the local normalized cross-correlation of their thumbnails.

    The correlation must exceed ``MIN_LOCAL_NCC`` before or after registration, or ``MIN_COARSE_NCC`` after further
    downsampling. Frames of different shapes never match. Otherwise, thumbnails smaller than ``MIN_FRAME_SIZE`` pixels
    always match, and thumbnails whose contrast differs by more than ``MAX_CONTRAST_RATIO`` never do.
    """
    if first_frame.pixels.shape != second_frame.pixels.shape:
        return False
    if min(first_frame.thumbnail.shape[2:]) < MIN_FRAME_SIZE:
        return True
    thumbnails = _crop_letterbox(first_frame.thumbnail, second_frame.thumbnail)
    stds = [float(thumbnail.std()) + 1e-7 for thumbnail in thumbnails]
    if max(stds) > MAX_CONTRAST_RATIO * min(stds):
        return False
    if _compute_local_ncc(thumbnails[0], thumbnails[1]) > MIN_LOCAL_NCC:
        return True
    # Strong noise decorrelates fine detail, but not coarse structure.
    coarse_thumbnails = [
        average_pool(thumbnail, min(thumbnail.shape[2:]) // COARSE_THUMBNAIL_SIZE) for thumbnail in thumbnails
    ]
    if _compute_local_ncc(coarse_thumbnails[0], coarse_thumbnails[1]) > MIN_COARSE_NCC:
        return True
    reference, moving_image = (
        (thumbnail - thumbnail.mean()) * (REGISTRATION_INPUT_STD / std)
        for thumbnail, std in zip(thumbnails, stds, strict=True)
    )
    flow = register_images(MaskedImage.from_unmasked(reference), MaskedImage.from_unmasked(moving_image))
    flow = blur_image(flow, WIDE_SMOOTHING_SIGMA)  # a smooth flow cannot warp one scene into a different one
    overlap = warp_by_flow(torch.ones_like(flow[:, :1]), flow / 2, border="zero")
    return _compute_local_ncc(reference, warp_image(moving_image, flow), overlap) > MIN_LOCAL_NCC


class ShotDetector:
    """Assigns a :class:`FrameType` to each frame of a stream.

    A frame that does not match the current shot stays pending for up to ``MAX_DROPOUT_FRAMES`` more frames.
    """

    def __init__(self) -> None:
        self._last_distinct_frame: AnalyzedFrame | None = None
        self._pending_frames = deque[AnalyzedFrame]()
        self._baseline_difference = 0.0

    def add_frame(self, pixels: Tensor) -> AnalyzedFrame:
        """Return the analysis of the next frame's input ``pixels`` ``(H, W, 1 or 3)``.

        If the result's ``frame_type`` is None, a later call or :meth:`flush_pending_frames` sets it. Pixel values are
        integers, or floats in [0, 1].
        """
        frame = AnalyzedFrame(pixels, _create_thumbnail(pixels))
        self._classify_frame(frame)
        return frame

    def flush_pending_frames(self) -> None:
        """Classify all pending frames, at the end of the stream."""
        while self._pending_frames:
            self._start_new_shot()

    def _classify_frame(self, frame: AnalyzedFrame) -> None:
        """Set ``frame.frame_type``, or queue ``frame`` if it could be either an outlier or the start of a shot."""
        if self._last_distinct_frame is None:
            frame.frame_type = FrameType.SHOT_START
            self._last_distinct_frame = frame
            return
        is_duplicate = self._detect_duplicate(self._last_distinct_frame, frame)
        if not (is_duplicate or is_same_scene(self._last_distinct_frame, frame)):
            self._pending_frames.append(frame)
            if len(self._pending_frames) > MAX_DROPOUT_FRAMES:
                self._start_new_shot()
            return
        while self._pending_frames:
            self._pending_frames.pop().frame_type = FrameType.OUTLIER
        frame.frame_type = FrameType.DUPLICATE if is_duplicate else FrameType.DISTINCT
        if not is_duplicate:
            self._last_distinct_frame = frame

    def _start_new_shot(self) -> None:
        """Start a shot at the oldest pending frame, and classify the other pending frames against it."""
        pending_frames = list(self._pending_frames)
        self._pending_frames.clear()
        self._last_distinct_frame = None
        self._baseline_difference = 0.0
        for frame in pending_frames:
            self._classify_frame(frame)

    def _detect_duplicate(self, previous_frame: AnalyzedFrame, frame: AnalyzedFrame) -> bool:
        """Return whether ``frame`` is an exact or re-encoded copy of ``previous_frame``, and update the baseline.

        The baseline is the last mean absolute difference between the thumbnails of distinct frames. The difference of a
        re-encoded copy is below both ``MAX_DUPLICATE_DIFFERENCE_RATIO`` times the baseline and
        ``MAX_CODEC_NOISE_RATIO`` times the thumbnail's standard deviation.
        """
        if previous_frame.pixels.shape != frame.pixels.shape:
            return False
        difference = float((frame.thumbnail - previous_frame.thumbnail).abs().mean())
        if not difference and torch.equal(frame.pixels, previous_frame.pixels):
            return True
        is_below_baseline = difference < MAX_DUPLICATE_DIFFERENCE_RATIO * self._baseline_difference
        if is_below_baseline and difference < MAX_CODEC_NOISE_RATIO * float(previous_frame.thumbnail.std()):
            # Without the decay, every frame after the end of a pan would be classified as a duplicate.
            self._baseline_difference *= BASELINE_DIFFERENCE_DECAY
            return True
        self._baseline_difference = difference
        return False


@torch.inference_mode()
def analyze_frames(frames: Iterable[Tensor]) -> Iterator[AnalyzedFrame]:
    """Yield each of ``frames``, ``(H, W, 1 or 3)``, classified as a shot start, distinct, a duplicate or an outlier.

    A frame is yielded at once, so this stage adds no latency. If it does not match its predecessor, its ``frame_type``
    is None until up to ``MAX_DROPOUT_FRAMES`` more frames have been read, or the stream has ended. Pixel values are
    integers, or floats in [0, 1].
    """
    detector = ShotDetector()
    yield from map(detector.add_frame, frames)
    detector.flush_pending_frames()


def wait_for_frame_types(frames: Iterable[AnalyzedFrame]) -> Iterator[AnalyzedFrame]:
    """Yield the ``frames`` from :func:`analyze_frames` in order, each once its ``frame_type`` is set."""
    queue = deque[AnalyzedFrame]()
    for frame in frames:
        queue.append(frame)
        while queue and queue[0].frame_type is not None:
            yield queue.popleft()
    yield from queue
