"""Finds the images, videos and frame sequences under a path."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from realatm.errors import InputError
from realatm.media import grouping
from realatm.media.frame import Frame
from realatm.media.image import formats
from realatm.media.image.axes import PlaneAxis
from realatm.media.image.sequence import ImageSequenceReader
from realatm.media.info import TIMESTAMP_TOLERANCE_SECONDS, Notify, VideoInfo, ignore_message
from realatm.media.pipes import is_pipe
from realatm.media.video import demuxing
from realatm.media.video.reader import VideoReader
from realatm.media.video.ser import SerReader

_SER_SUFFIX = ".ser"
_VIDEO_SUFFIXES = {_SER_SUFFIX, *demuxing.CONTAINER_SUFFIXES}
_CAMERA_RAW_SUFFIXES = (".cr3", ".crm", ".raf")  # FFmpeg would decode their embedded previews, not the raw data
_IGNORED_NAME_PREFIXES = (".", "__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")  # hidden and system files


def get_natural_sort_key(path: Path) -> list[str | int]:
    """Return a case-insensitive sort key for ``path`` that orders ``frame2`` before ``frame10``."""
    parts = re.split(r"([0-9]+)", path.name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


@dataclass(frozen=True)
class Source:
    """One input: an image, a sequence of frame files, or a clip in one file or pipe.

    Args:
        path: The file or pipe, or the directory of the frame files.
        files: The image files, if each frame is a separate file.
        frame_rate: Frames per second, used if the clip has no timestamps.
        plane_axis: Overrides the file's metadata on whether the planes of a FITS cube or TIFF stack are frames or RGB.
    """

    path: Path
    files: tuple[Path, ...] = ()
    frame_rate: Fraction | None = None
    plane_axis: PlaneAxis | None = None

    def with_plane_axis(self, plane_axis: PlaneAxis | None) -> Source:
        """Return a copy with ``plane_axis``, which can change whether a file is read as an image or as a clip."""
        is_one_image_file = len(self.files) <= 1 and formats.get_image_format(self.path) and self.path.is_file()
        files = _create_file_source(self.path, plane_axis).files if plane_axis and is_one_image_file else self.files
        return replace(self, files=files, plane_axis=plane_axis)

    @property
    def is_video(self) -> bool:
        """Whether the source is a clip in one file or pipe."""
        return not self.files

    @property
    def is_clip(self) -> bool:
        """Whether the source is a video or a frame sequence, and not a single image."""
        return len(self.files) != 1

    @property
    def has_container(self) -> bool:
        """Whether the source is a video file that FFmpeg demuxes, so that it can be reopened to copy other streams.

        This is false for pipes, SER files and images.
        """
        return isinstance(self._reader, VideoReader) and not is_pipe(self.path)

    @cached_property
    def _reader(self) -> ImageSequenceReader | SerReader | VideoReader:
        """The reader for this source, selected by its file type and suffix."""
        if is_pipe(self.path):
            return VideoReader(self.path, self.frame_rate)
        if self.files or formats.get_image_format(self.path):
            return ImageSequenceReader(self.path, self.files, self.frame_rate, self.plane_axis)
        if self.path.suffix.lower() == _SER_SUFFIX:
            return SerReader(self.path, self.frame_rate)
        return VideoReader(self.path, self.frame_rate)

    @property
    def info(self) -> VideoInfo:
        """The stream properties. The first access opens the source."""
        return self._reader.info

    def read_frames(
        self, start: float = 0.0, end: float = math.inf, notify: Notify = ignore_message
    ) -> Iterator[Frame]:
        """Return an iterator over the frames with timestamps in ``[start, end)``, in seconds after the first frame.

        ``notify`` receives non-fatal messages, such as that the video was deinterlaced.
        """
        frames = self._reader.read_frames(start, notify)
        if end == math.inf:
            return frames
        return takewhile(lambda frame: self.info.pts_to_seconds(frame.pts) + TIMESTAMP_TOLERANCE_SECONDS < end, frames)

    frames = read_frames  # public alias


def _create_file_source(path: Path, plane_axis: PlaneAxis | None = None) -> Source:
    """Return an image source for ``path``, or a clip source if the file is a video or has several frames.

    ``plane_axis`` overrides the file's metadata on whether its planes count as frames or as RGB channels.
    """
    image_format = formats.get_image_format(path)
    if image_format is None:
        is_image = path.suffix.lower() not in _VIDEO_SUFFIXES and formats.is_image_file(path)
        return Source(path, (path,) if is_image else ())
    with suppress(InputError):  # the error is reported later, when the file is processed
        if image_format.is_multipage and formats.count_pages(path, plane_axis) > 1:
            return Source(path)
    return Source(path, (path,))


def list_directory(directory: Path) -> list[Path]:
    """Return the entries of ``directory`` in natural sort order, without hidden and system files."""
    try:
        paths = [path for path in directory.iterdir() if not path.name.startswith(_IGNORED_NAME_PREFIXES)]
    except OSError as error:
        raise InputError(f"cannot list directory {directory}: {error.strerror}") from error
    return sorted(paths, key=get_natural_sort_key)


def list_sources(directory: Path, on_skip: Callable[[Path], None] | None = None) -> list[Source]:
    """Return the sources in ``directory``, not recursively. ``on_skip`` is called with each unsupported file.

    Images whose names differ only in their numbers form one source if :func:`grouping.is_frame_sequence` accepts them.
    """
    sources, images_by_name_pattern = [], defaultdict(list)
    for path in list_directory(directory):
        if path.is_dir():
            continue
        if path.suffix.lower() in _VIDEO_SUFFIXES and not is_pipe(path):
            sources.append(Source(path))
        elif formats.get_image_format(path) and not is_pipe(path):
            images_by_name_pattern[re.sub(r"[0-9]+", "0", path.name.casefold())].append(path)
        elif on_skip:
            on_skip(path)
    for files in images_by_name_pattern.values():
        is_sequence = not _create_file_source(files[0]).is_clip and grouping.is_frame_sequence(files)
        sources += [Source(directory, tuple(files))] if is_sequence else map(_create_file_source, files)
    return sources


def _walk_directory(
    directory: Path, ancestors: frozenset[Path], on_skip: Callable[[Path], None] | None
) -> Iterator[Source]:
    """Yield the sources under ``directory``, recursively, and call ``on_skip`` with each unsupported file.

    ``ancestors`` holds the resolved paths of the enclosing directories, so that symlink cycles are not followed.
    """
    if (resolved_path := directory.resolve()) not in ancestors:
        yield from list_sources(directory, on_skip)
        for subdirectory in filter(Path.is_dir, list_directory(directory)):
            yield from _walk_directory(subdirectory, ancestors | {resolved_path}, on_skip)


def find_sources(path: Path, on_skip: Callable[[Path], None] | None = None) -> list[Source]:
    """Return the sources in ``path``, which is a file, a pipe or a directory tree. Raise InputError if there are none.

    ``on_skip`` is called with each unsupported file in a directory.
    """
    if is_pipe(path):
        return [Source(path)]
    if not path.exists():
        raise InputError(f"{path} does not exist; check the path")
    if path.is_dir():
        if sources := list(_walk_directory(path, frozenset(), on_skip)):
            return sources
        raise InputError(f"{path} contains no images or videos in a supported format; check the path")
    if not path.stat().st_size:
        raise InputError(f"{path} is empty; copy or export it again")
    if path.suffix.lower() in _CAMERA_RAW_SUFFIXES:
        raise InputError(
            f"{path} is in a camera raw format ({path.suffix}), which is unsupported; export it as TIFF or video first"
        )
    return [_create_file_source(path)]


def find_single_source(path: Path) -> Source:
    """Return the only source in ``path``, or raise InputError if there are several."""
    sources = find_sources(path)
    if len(sources) > 1:
        raise InputError(f"{path} contains {len(sources)} separate sources; pass a single clip or image")
    return sources[0]


one_source = find_single_source  # public alias
