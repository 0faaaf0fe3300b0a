"""An output directory: the frames of one source, or a tree of results that mirrors the input directory."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from realatm.atomic_write import atomic_write, list_visible_files
from realatm.errors import InputError
from realatm.media.image.png import has_realatm_signature
from realatm.media.info import Notify
from realatm.media.sources import Source
from realatm.memory import describe_allocation_failure
from realatm.pipeline import output_paths
from realatm.pipeline.frame_tags import find_superseded_frames

SourceConverter = Callable[[Source, Path, str, Mapping[Path, Path]], None]
"""A function ``(source, path, suffix, result_paths)`` that writes the result of ``source`` to ``path``.

``suffix`` selects the format, and is empty for a directory of frames. ``result_paths`` maps an input file to the
path whose file name its output frame receives. A frame without an entry is named by its index.
"""


def _get_sequence_keys(directory: Path) -> dict[Path, tuple[Path, str]]:
    """Map the relative path of each file under ``directory`` to its parent and its name with numbers replaced by 0.

    Files with equal keys would be read as one clip.
    """
    paths = (path.relative_to(directory) for path in list_visible_files(directory))
    return {path: (path.parent, re.sub(r"[0-9]+", "0", path.name.casefold())) for path in paths}


class OutputDirectory:
    """Names and writes the results of ``sources``, which were found at ``input_path``.

    ``is_still`` means that each clip is fused into one image. ``codec`` is the requested video codec, or None. With
    ``is_tree``, the results mirror the input directory. ``failures`` maps each failed source to its error message.
    """

    def __init__(self, sources: list[Source], input_path: Path, is_still: bool, codec: str | None) -> None:
        self.sources, self.input_path, self.is_still, self.codec = sources, input_path, is_still, codec
        self.is_tree = len(sources) > 1 or (codec is not None and sources[0].path != input_path)
        self.failures: dict[Source, str] = {}
        self._input_directory = input_path if input_path.is_dir() else input_path.parent
        groups = [self._get_input_paths_and_suffix(source) for source in sources if self._is_named_after_input(source)]
        self._result_paths = {
            self._input_directory / path: result_path if self.is_tree else Path(result_path.name)
            for path, result_path in output_paths.assign_result_paths(groups).items()
        }

    def _is_named_after_input(self, source: Source) -> bool:
        """Return whether the results of ``source`` are named after its input files, instead of being numbered."""
        return self.is_tree or source.path.is_dir() or not source.is_clip

    def _get_result_suffix(self, source: Source) -> str:
        """Return the file suffix of the result of ``source``, or an empty string if it is a directory of frames."""
        if not self.is_tree:
            return ""
        return (
            output_paths.get_default_suffix(source, self.is_still, self.codec)
            if source.is_clip
            else output_paths.get_frame_suffix(source)
        )

    def _get_input_paths_and_suffix(self, source: Source) -> tuple[list[Path], str]:
        """Return the input paths after which the results of ``source`` are named, and the results' file suffix.

        The paths are relative to the input directory. If the result is a single file, only the first path is returned.
        """
        paths = [path.relative_to(self._input_directory) for path in source.files or [source.path]]
        try:
            suffix = self._get_result_suffix(source)
            return (paths[:1], suffix) if suffix else (paths, output_paths.get_frame_suffix(source))
        except InputError, OSError:  # the error is reported when the source is read; its name stays reserved
            return paths, paths[0].suffix

    def _validate_existing_files(self, directory: Path) -> None:
        """Raise ``InputError`` if ``directory`` contains a non-hidden file that may belong to the user.

        A file is accepted if a new result has the same path, or if it is a PNG whose Software tag names realatm.
        """
        result_paths = {directory / path for path in self._result_paths.values()}
        for file in list_visible_files(directory):
            if not (file in result_paths or has_realatm_signature(file)):
                raise InputError(
                    f"output directory {directory} contains {file.name}, which realatm did not write; "
                    "pass another --output"
                )

    def _write_source_result(self, source: Source, new_directory: Path, convert_source: SourceConverter) -> None:
        """Run ``convert_source`` on ``source``, and move the complete result into ``new_directory``."""
        suffix = self._get_result_suffix(source)
        result_path = new_directory / self._result_paths[(*source.files, source.path)[0]]
        with TemporaryDirectory(dir=new_directory.parent) as temporary_directory:
            temporary_path = Path(temporary_directory, f"result{suffix}")
            convert_source(source, temporary_path, suffix, self._result_paths)
            result_path.parent.mkdir(parents=True, exist_ok=True)
            for file in [temporary_path] if suffix else list(temporary_path.iterdir()):
                file.rename(result_path if suffix else result_path.with_name(file.name))

    def _write_tree(self, new_directory: Path, convert_source: SourceConverter, notify: Notify) -> None:
        """Run ``convert_source`` on every source, writing to ``new_directory``. Raise ``InputError`` if all fail.

        The error message of each source that fails is recorded in ``failures`` and passed to ``notify``.
        """
        for source in self.sources:
            try:
                self._write_source_result(source, new_directory, convert_source)
            except Exception as error:
                message = describe_allocation_failure(error)
                if not (message or isinstance(error, InputError | PermissionError)):
                    raise
                message = self.failures[source] = message or str(error)
                notify(message if str(source.path) in message else f"{source.path}: {message}")
        if len(self.failures) == len(self.sources):
            raise InputError(f"every scene in {self.input_path} failed; first error: {self.failures[self.sources[0]]}")

    def _report_renamed_results(self, new_directory: Path, notify: Notify) -> None:
        """Call ``notify`` for each result in ``new_directory`` whose stem differs from its input's stem."""
        for source in self.sources:
            input_path = (*source.files, source.path)[0]
            result_path = self._result_paths.get(input_path)
            if result_path and result_path.stem != input_path.stem and (new_directory / result_path).exists():
                notify(f"{input_path}: its result is named {result_path.name}, since another input has the same stem")

    def _report_retained_files(
        self, new_directory: Path, directory: Path, removed_paths: set[Path], notify: Notify
    ) -> None:
        """Call ``notify`` if ``directory`` retains files whose names differ from a new result's only in numbers.

        Such files would later be read as frames of the new clip. ``new_directory`` contains the new results.
        ``removed_paths`` are about to be deleted, so they are not reported.
        """
        if self.is_still or not any(source.is_clip for source in self.sources):
            return
        new_keys_by_path = _get_sequence_keys(new_directory)
        new_keys = set(new_keys_by_path.values())
        retained_paths = [
            path
            for path, key in _get_sequence_keys(directory).items()
            if key in new_keys and path not in new_keys_by_path and directory / path not in removed_paths
        ]
        if retained_paths:
            notify(
                f"{directory}: kept {len(retained_paths)} earlier results whose names differ from the new ones only in "
                f"their numbers, such as {min(retained_paths)}"
            )

    def write_results(self, directory: Path, overwrite: bool, convert_source: SourceConverter, notify: Notify) -> None:
        """Write all results to ``directory`` atomically. If some sources fail, write the rest, then raise an error.

        ``overwrite`` permits replacing earlier results. ``convert_source`` writes one source's result. ``notify``
        receives the messages about failed sources, renamed results and retained files.
        """
        if directory.is_dir():
            self._validate_existing_files(directory)
        superseded_frames = set[Path]()
        with atomic_write(directory, overwrite, superseded_frames.__contains__) as new_directory:
            if self.is_tree:
                self._write_tree(new_directory, convert_source, notify)
            else:
                convert_source(self.sources[0], new_directory, "", self._result_paths)
            superseded_frames.update(find_superseded_frames(new_directory, directory.resolve()))
            self._report_renamed_results(new_directory, notify)
            self._report_retained_files(new_directory, directory.resolve(), superseded_frames, notify)
        if self.failures:
            names = ", ".join(str(source.path) for source in self.failures)
            raise InputError(
                f"{len(self.failures)} of {len(self.sources)} scenes failed: {names}; the rest are in {directory}"
            )
