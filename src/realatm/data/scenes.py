"""Random access, in bounded memory, to the frames of a directory tree of images and videos."""

import hashlib
import logging
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from realatm.data.cache import ArrayCache
from realatm.data.layouts import find_cases, find_paired_directory
from realatm.errors import InputError
from realatm.media.image.formats import read_image
from realatm.media.sources import Source, find_sources

log = logging.getLogger(__name__)
MAX_IMAGE_CACHE_BYTES = 512 << 20
"""The memory limit for decoded images, per :class:`SceneCollection`."""
MIN_SEGMENT_FRAME_COUNT = 52
"""The minimum length of a cached video segment, size limit permitting. It equals the default ``clips.longest``."""
MAX_SAMPLING_ATTEMPTS = 10_000
"""The number of unreadable random samples after which a dataset counts as unreadable."""


def compute_fingerprint(source: Source) -> list[tuple[str, int, int]]:
    """Return the resolved path, size in bytes and modification time in nanoseconds of each file of ``source``."""
    statuses = {path: path.stat() for path in source.files or [source.path] if path.exists()}
    return [(str(path.resolve()), status.st_size, status.st_mtime_ns) for path, status in statuses.items()]


def _compute_entry_name(source: Source, megabytes: int, sample_segments: bool) -> str:
    """Return the :class:`ArrayCache` entry name for the result of :func:`_decode_video` with these arguments."""
    key = repr((compute_fingerprint(source), megabytes, sample_segments))
    return f"frames/{hashlib.sha256(key.encode()).hexdigest()[:24]}.npy"


def _compute_frame_capacity(frame: np.ndarray, megabytes: int) -> int:
    """Return how many frames of ``frame.nbytes`` bytes each fit in ``megabytes`` MiB, but at least 1."""
    return max((megabytes << 20) // frame.nbytes, 1)


def _decode_video(source: Source, megabytes: int, sample_segments: bool, output_path: Path) -> None:
    """Write ``source`` to ``output_path`` as a ``.npy`` array of shape ``(segment_count, length, H, W, C)``.

    Each segment holds ``length`` consecutive frames.
    A video that fits in ``megabytes`` is one segment. A longer video gives evenly spaced segments with
    ``sample_segments``, and otherwise its first frames.
    """
    first_frame = next(source.read_frames()).pixels
    capacity, segment_count = _compute_frame_capacity(first_frame, megabytes), 1
    if source.info.frame_count > capacity:
        log.info("%s: using about %d of its frames; increase data.video_megabytes to use more", source.path, capacity)
        segment_count = max(capacity // MIN_SEGMENT_FRAME_COUNT, 1) if sample_segments else 1
    segment_length = capacity // segment_count
    stride = max(source.info.frame_count // segment_count, segment_length)
    with output_path.open("wb") as file:

        def write_header(*leading_shape: int) -> None:  # NumPy's padding gives it the same size for any frame count
            """Write the ``.npy`` header for ``leading_shape``, which is the segment count and the segment length."""
            file.seek(0)
            shape = (*leading_shape, *first_frame.shape)
            header = {"descr": first_frame.dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)

        write_header(segment_count, segment_length)
        frame_count = 0
        for index, frame in enumerate(source.read_frames()):
            if index % stride < segment_length:
                file.write(frame.pixels.tobytes())
                frame_count += 1
            if frame_count == segment_count * segment_length:
                break
        # The container's frame count is an estimate, so the video can end early. A partial last segment is ignored.
        segment_length = min(segment_length, frame_count)
        write_header(frame_count // segment_length, segment_length)


class SceneCollection:
    """Scenes to sample frames from, one per source. Unreadable videos are skipped with a warning.

    Videos are decoded once into ``cache`` and memory-mapped. Images are decoded on demand and cached in memory.

    Args:
        video_megabytes: The size limit of each decoded video, in MiB.
        sample_segments: Whether a video above the limit is cached as evenly spaced segments, or as its first frames.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        video_megabytes: int = 1024,
        cache: ArrayCache | None = None,
        sample_segments: bool = True,
    ) -> None:
        self.sources: list[Source] = []
        self.video_megabytes = video_megabytes
        self.sample_segments = sample_segments
        self.cache = cache or ArrayCache()
        self._entry_names: dict[Source, str] = {}
        self._image_cache: dict[Path, np.ndarray] = {}
        self._image_cache_bytes = 0
        self._logged_errors: set[str] = set()
        for source in sources:
            try:
                if source.is_video:
                    self._entry_names[source] = _compute_entry_name(source, video_megabytes, sample_segments)
                    self._load_video(source)
                self.sources.append(source)
            except InputError as error:
                self._log_error_once(error)

    @classmethod
    def split_train_validation(
        cls, root: Path, validation_fraction: float, seed: int, video_megabytes: int, cache: ArrayCache | None = None
    ) -> tuple[SceneCollection, SceneCollection]:
        """Return the scenes under ``root`` as training and validation collections, split randomly with ``seed``.

        Validation gets ``validation_fraction`` of the scenes, and ``video_megabytes`` limits each decoded video. If
        only one split has a readable frame, it is returned as both. A paired dataset's ground truth is excluded.
        """
        sources = [case.source for case in find_cases(root)] if find_paired_directory(root) else find_sources(root)
        order = np.random.default_rng(seed).permutation(len(sources))
        validation_count = min(max(round(validation_fraction * len(sources)), 1), len(sources) - 1)
        splits = (
            cls([sources[index] for index in indices], video_megabytes, cache)
            for indices in (order[validation_count:], order[:validation_count])
        )
        readable_splits = [split for split in splits if split.has_readable_frame()]
        if not readable_splits:
            raise InputError(f"{root} contains no readable images or videos; see the warnings above")
        if len(readable_splits) == 1:
            log.warning("%s has too few scenes for a validation split, so validation uses the training scenes", root)
        return readable_splits[0], readable_splits[-1]

    def merge_collections(self, other: SceneCollection) -> SceneCollection:
        """Return a collection of the sources of ``self`` and ``other``, without duplicates."""
        sources = list(dict.fromkeys(self.sources + other.sources))
        return SceneCollection(sources, self.video_megabytes, self.cache, self.sample_segments)

    def _log_error_once(self, error: InputError) -> None:
        """Log ``error`` as a warning, unless the same message was already logged."""
        if str(error) not in self._logged_errors:
            self._logged_errors.add(str(error))
            log.warning("Skipping a file: %s", error)

    def _load_video(self, source: Source) -> np.ndarray:
        """Return ``source`` as memory-mapped ``Frame.pixels``, ``(segment_count, segment_length, H, W, C)``."""
        write_entry = partial(_decode_video, source, self.video_megabytes, self.sample_segments)
        return self.cache.get_or_create(self._entry_names[source], write_entry)

    def get_frame_count(self, scene_index: int) -> int:
        """Return the number of available frames of a scene, which ``video_megabytes`` limits for a video."""
        source = self.sources[scene_index]
        return math.prod(self._load_video(source).shape[:2]) if source.is_video else len(source.files)

    def is_size_limited(self, scene_index: int) -> bool:
        """Return whether a scene is a video that fills ``video_megabytes``, and so may have been truncated."""
        source = self.sources[scene_index]
        if not source.is_video:
            return False
        capacity = _compute_frame_capacity(self._load_video(source)[0, 0], self.video_megabytes)
        return self.get_frame_count(scene_index) == capacity

    def read_frame(self, scene_index: int, frame_index: int) -> np.ndarray | None:
        """Return frame ``frame_index`` of scene ``scene_index``, or None for a corrupt file, which is logged once.

        The frame is ``(H, W, C)``: uint8, uint16, or float32 in [0, 1].
        """
        source = self.sources[scene_index]
        if source.is_video:
            segments = self._load_video(source)
            return segments[divmod(frame_index, segments.shape[1])]
        path = source.files[frame_index]
        if path in self._image_cache:
            return self._image_cache[path]
        try:
            pixels = read_image(path).pixels
        except InputError as error:
            self._log_error_once(error)
            return None
        if self._image_cache_bytes + pixels.nbytes <= MAX_IMAGE_CACHE_BYTES:
            self._image_cache[path] = pixels
            self._image_cache_bytes += pixels.nbytes
        return pixels

    def has_readable_frame(self) -> bool:
        """Return whether any frame of any scene can be decoded."""
        return any(
            self.read_frame(scene_index, frame_index) is not None
            for scene_index in range(len(self.sources))
            for frame_index in range(self.get_frame_count(scene_index))
        )

    @staticmethod
    def sample_frame_range(scene_length: int, frame_count: int, rng: np.random.Generator) -> range:
        """Return a random range of up to ``frame_count`` consecutive indices below ``scene_length``."""
        start = int(rng.integers(max(scene_length - frame_count, 0) + 1))
        return range(start, min(start + frame_count, scene_length))

    def sample_clip_indices(self, scene_index: int, frame_count: int, rng: np.random.Generator) -> range:
        """Return the indices of up to ``frame_count`` frames of a scene that are consecutive in its source."""
        source = self.sources[scene_index]
        segment_count, segment_length = (
            self._load_video(source).shape[:2] if source.is_video else (1, len(source.files))
        )
        offset = segment_length * int(rng.integers(segment_count)) if segment_count > 1 else 0
        indices = self.sample_frame_range(segment_length, frame_count, rng)
        return range(offset + indices.start, offset + indices.stop)

    def read_frames(self, scene_index: int, frame_indices: range) -> list[np.ndarray]:
        """Return the frames at ``frame_indices`` of scene ``scene_index``, skipping any corrupt frames at the start.

        Each frame is ``(H, W, C)``: uint8, uint16, or float32 in [0, 1]. Reading stops at the first later frame that is
        corrupt or differs in shape.
        """
        frames: list[np.ndarray] = []
        for frame_index in frame_indices:
            frame = self.read_frame(scene_index, frame_index)
            if frames and (frame is None or frame.shape != frames[0].shape):
                break
            if frame is not None:
                frames.append(frame)
        return frames

    def sample_frames(self, rng: np.random.Generator, frame_count: int = 1) -> list[np.ndarray]:
        """Return between 1 and ``frame_count`` consecutive frames of a uniformly sampled scene.

        Each frame is ``(H, W, C)``: uint8, uint16, or float32 in [0, 1].
        """
        for _ in range(MAX_SAMPLING_ATTEMPTS):
            scene_index = int(rng.integers(len(self.sources)))
            if frames := self.read_frames(scene_index, self.sample_clip_indices(scene_index, frame_count, rng)):
                return frames
        raise InputError(
            f"training files such as {self.sources[0].path} are no longer readable; check that their disk is mounted"
        )

    def sample_clip(self, rng: np.random.Generator, frame_count: int) -> list[np.ndarray]:
        """Return up to ``frame_count`` consecutive frames of a random multi-frame scene, or ``[]`` if there is none.

        Each frame is ``(H, W, C)``: uint8, uint16, or float32 in [0, 1].
        """
        scene_indices = [index for index, source in enumerate(self.sources) if source.is_clip]
        if not scene_indices:
            return []
        scene_index = int(rng.choice(scene_indices))
        return self.read_frames(scene_index, self.sample_clip_indices(scene_index, frame_count, rng))
