"""The batch driver: finds the sources of an input path, validates the output, and runs a job on each source."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from realatm.atomic_write import atomic_write, validate_output_path
from realatm.errors import InputError, TruncatedRecordingError
from realatm.media.image import formats
from realatm.media.info import Notify
from realatm.media.pipes import STANDARD_STREAM_PATH, is_pipe
from realatm.media.sources import Source, find_sources
from realatm.media.video.codec_selection import CODECS_BY_SUFFIX, validate_codec
from realatm.media.video.writer import OutputSettings, get_container_suffix
from realatm.pipeline import output_paths
from realatm.pipeline.frame_writer import FrameWriter
from realatm.pipeline.output_directory import OutputDirectory, SourceConverter
from realatm.pipeline.recording import RecoverableFrameSource
from realatm.pipeline.selection import FrameSource, Selection

log = logging.getLogger(__name__)

MAX_LISTED_SOURCE_COUNT = 5  # the number of source names that an error message lists

SourceJob = Callable[[FrameSource, FrameWriter], None]
"""Reads the frames of one source, processes them, and passes the results to ``FrameWriter.write_frames``."""
ProgressCallback = Callable[[Source, int, int | None], None]
"""Called with a source, its completed frame count and its estimated total. An exception cancels the conversion."""


def _join_unique_names(names: Iterable[str | Path]) -> str:
    """Return ``names`` separated by commas, without duplicates."""
    return ", ".join(dict.fromkeys(map(str, names)))


@dataclass(frozen=True)
class Conversion:
    """Runs ``job`` on every source of an input path.

    Args:
        is_still: Whether ``job`` fuses a clip into one image. Progress then counts frames read, not frames written.
        selection: The part of each source to read.
        settings: The encoding options of the output.
        notify: Called once with each non-fatal message, such as about a skipped file or dropped metadata.
        on_progress: Called after each frame, or None.
    """

    job: SourceJob
    is_still: bool = False
    selection: Selection = field(default_factory=Selection)
    settings: OutputSettings = field(default_factory=OutputSettings)
    notify: Notify = log.warning
    on_progress: ProgressCallback | None = None

    def convert_input(
        self,
        path: Path,
        output_path: Path | None,
        overwrite: bool = False,
        name_tag: str = "restored",
        sources: list[Source] | None = None,
    ) -> Path:
        """Convert the input at ``path``, write the output atomically, and return the output's path.

        Args:
            output_path: A file, a directory or a pipe. With None, the output is written beside ``path``.
            overwrite: Whether to replace an existing output.
            name_tag: The text that is appended to the input's stem in the default output name.
            sources: The sources to convert. By default, all that are found at ``path``.
        """
        skipped_paths: list[Path] = []
        sources = list(map(self.selection.configure_source, sources or find_sources(path, skipped_paths.append)))
        if skipped_paths:
            self.notify(f"Skipped files that are not a supported image or video: {_join_unique_names(skipped_paths)}")
        output_path = output_path or self._get_default_output_path(path, sources, name_tag)
        read_errors = list[Exception]()
        convert_source = partial(self._convert_source, read_errors=read_errors)
        if is_pipe(output_path):
            source, suffix = self._select_single_source(sources, path), get_container_suffix(output_path, self.settings)
            self._validate_format(source, suffix)
            convert_source(source, output_path, suffix, {})
        else:
            self._convert_to_disk(sources, path, output_path, overwrite, convert_source)
        if read_errors:
            cause = str(read_errors[0]).partition("; ")[0]  # the remedy applies only to a file, which can be reread
            raise TruncatedRecordingError(f"{cause}; the frames before the error were written to {output_path}")
        return output_path

    def _get_default_output_path(self, path: Path, sources: list[Source], name_tag: str) -> Path:
        """Return ``<stem>_<name_tag>`` beside ``path``, with a suffix if the result of ``sources`` is one file."""
        if is_pipe(path):
            raise InputError(f"input {path} is a pipe, so there is no default output; pass -o FILE, or -o - for stdout")
        suffix = ""
        if len(sources) == 1:
            suffix = output_paths.get_default_suffix(sources[0], self.is_still, self.settings.codec)
        return output_paths.get_default_output_path(path, suffix, name_tag)

    def _convert_to_disk(
        self, sources: list[Source], path: Path, output_path: Path, overwrite: bool, convert_source: SourceConverter
    ) -> None:
        """Convert ``sources``, found at ``path``, to the file or directory ``output_path``, atomically.

        ``convert_source`` writes one source's result. ``overwrite`` permits replacing an existing output, but never
        an input.
        """
        input_files = [
            file for source in sources for file in source.files or [source.path] if file != STANDARD_STREAM_PATH
        ]
        validate_output_path(output_path, input_files, overwrite)
        if output_path.is_dir() or not output_path.suffix:
            directory = OutputDirectory(sources, path, self.is_still, self.settings.codec)
            if not directory.is_tree:
                self._validate_format(sources[0], "")
            directory.write_results(output_path, overwrite, convert_source, self.notify)
            return
        source = self._select_single_source(sources, path)
        self._validate_format(source, output_path.suffix.lower())
        with atomic_write(output_path, overwrite) as temporary_path:
            convert_source(source, temporary_path, output_path.suffix, {})

    def _convert_source(
        self, source: Source, path: Path, suffix: str, result_paths: Mapping[Path, Path], read_errors: list[Exception]
    ) -> None:
        """Run the job on ``source``, and write the result to ``path`` in the format of ``suffix``.

        Args:
            suffix: A file suffix, or an empty string for a directory of frames.
            result_paths: The output path for each input file. A frame is written under that path's file name.
            read_errors: Receives the error of an input pipe that fails in mid-stream.
        """

        @cache  # each pass over the frames repeats the same messages
        def notify_once(message: str) -> None:
            self.notify(f"{source.path}: {message}")

        def report_progress(frame_count: int) -> None:
            """Call ``on_progress``. ``frame_count`` is the number of frames read, and is used only for a still."""
            if self.on_progress:
                completed_count = frame_count if self.is_still else writer.written_frame_count
                self.on_progress(source, completed_count, frame_source.frame_count)

        requires_uniform_size = bool(suffix) or self.is_still
        frame_source = RecoverableFrameSource(
            source, self.selection, requires_uniform_size, notify_once, report_progress, read_errors
        )
        on_frame_written = None if self.is_still else report_progress
        writer = FrameWriter(frame_source, path, suffix, result_paths, self.settings, self.is_still, on_frame_written)
        self.job(frame_source, writer)
        if writer.dropped_metadata:
            notify_once(f"left out of the output: {_join_unique_names(writer.dropped_metadata)}")

    def _select_single_source(self, sources: list[Source], path: Path) -> Source:
        """Return the only one of ``sources``, which were found at ``path``, for an output that is a single file.

        If ``sources`` are one clip and some images, and the clip has more frame files than there are images, return the
        clip and report the images as skipped. Otherwise, several sources raise ``InputError``.
        """
        clips = [source for source in sources if source.is_clip]
        image_paths = [source.path for source in sources if not source.is_clip]
        if len(clips) == 1 and len(clips[0].files) > len(image_paths) > 0:
            self.notify(
                f"Skipped images that are not part of the clip in {clips[0].path}: {_join_unique_names(image_paths)}"
            )
            return clips[0]
        if len(sources) > 1:
            names = _join_unique_names(source.path.name for source in sources[:MAX_LISTED_SOURCE_COUNT])
            names += ", …" * (len(sources) > MAX_LISTED_SOURCE_COUNT)
            raise InputError(f"{path} contains {len(sources)} separate scenes ({names}); pass a directory as --output")
        return sources[0]

    def _validate_format(self, source: Source, suffix: str) -> None:
        """Raise ``InputError`` if the result of ``source`` cannot be written in the format of ``suffix``.

        An empty ``suffix`` means a directory of frames. ``settings.codec`` and ``selection.frame_rate`` are validated
        too.
        """
        supported_suffixes = (*formats.FORMATS_BY_SUFFIX, *CODECS_BY_SUFFIX)
        if suffix and suffix not in supported_suffixes:
            raise InputError(
                f"cannot write {suffix} files; use {' '.join(supported_suffixes)}, or no suffix for a directory of PNGs"
            )
        validate_codec(suffix, self.settings.codec)
        image_format = formats.FORMATS_BY_SUFFIX.get(suffix)
        if image_format and not image_format.is_multipage and source.is_clip and not self.is_still:
            raise InputError(
                f"{source.path} is a clip, but a {suffix} file stores one image; "
                "pass a video or a directory as --output, or use --still"
            )
        if self.selection.frame_rate and source.is_video and source.info.has_timestamps:
            raise InputError(
                f"--fps is {self.selection.frame_rate}, but {source.path} has timestamps, and --fps applies only to "
                "input without them; omit --fps"
            )
