"""Pairing of degraded sources with their ground truth, in the directory layouts of public turbulence datasets."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from realatm.errors import InputError
from realatm.media.sources import Source, find_single_source, find_sources, list_directory, list_sources

Layout = Literal["parallel_trees", "single_scene", "otis", "realatm"]
"""The layouts that include ground truth:

- ``parallel_trees``: directories ``turb/`` and ``gt/``, whose contents match by name.
- ``single_scene``: ``turb`` and ``gt``, of which at least one is a file.
- ``otis``: frames next to a directory ``gt/``, as in the OTIS dataset.
- ``realatm``: ``frames`` or ``video``, next to ``truth`` (aligned) or ``reference`` (unaligned).
"""


@dataclass(frozen=True)
class Case:
    """One degraded input of a dataset, ``source``, with its optional ground truth.

    ``needs_alignment`` is true if the ground truth was recorded or rendered separately, so that its translation and
    photometric gain and offset must be fitted to ``source``.
    """

    name: str
    source: Source
    ground_truth: Source | None = None
    needs_alignment: bool = False


def _open_frame_directory(directory: Path) -> Source:
    """Return all images in ``directory`` as the frames of one source, even if ``list_sources`` separates them."""
    sources = list_sources(directory)
    if len(sources) < 2 or any(source.is_video for source in sources):
        return sources[0] if len(sources) == 1 else find_single_source(directory)
    return Source(directory, tuple(file for source in sources for file in source.files))


def open_single_scene(path: Path) -> Source:
    """Return the source at ``path``, a file or directory that is known to contain exactly one scene."""
    return _open_frame_directory(path) if path.is_dir() else find_single_source(path)


def _compute_match_key(path: Path, root: Path) -> str:
    """Return ``path`` relative to ``root``, without its file extension and in Unicode normal form NFC."""
    relative_path = path.relative_to(root) if path.is_dir() else path.relative_to(root).with_suffix("")
    return unicodedata.normalize("NFC", relative_path.as_posix())  # macOS may store accents decomposed


def _match_parallel_trees(degraded_root: Path, ground_truth_root: Path) -> Iterator[tuple[Source, Source]]:
    """Yield each source under ``degraded_root`` with the source at the same relative path in ``ground_truth_root``.

    If each root contains exactly one source, those two are paired whatever their names.
    """
    ground_truths, sources = find_sources(ground_truth_root), find_sources(degraded_root)
    paths_by_key = {
        _compute_match_key(path, ground_truth_root): path
        for ground_truth in ground_truths
        for path in (ground_truth.path, *ground_truth.files)
    }
    for source in sources:
        matching_files = [paths_by_key.get(_compute_match_key(file, degraded_root)) for file in source.files]
        if matching_files and all(matching_files):
            yield source, Source(ground_truth_root, tuple(filter(None, matching_files)))
        elif matching_path := paths_by_key.get(_compute_match_key(source.path, degraded_root)):
            yield source, open_single_scene(matching_path)
        elif len(ground_truths) == len(sources) == 1:
            yield source, ground_truths[0]
        else:
            raise InputError(
                f"{source.path} has no ground truth of the same name in {ground_truth_root}; "
                "add it, or move the input out of the dataset"
            )


def _index_entries_by_name(directory: Path) -> dict[str, Path]:
    """Return the entries of ``directory`` by case-folded name, without the extension for a file."""
    return {(path.name if path.is_dir() else path.stem).casefold(): path for path in list_directory(directory)}


def _iterate_subdirectories(directory: Path) -> Iterator[Path]:
    """Iterate over the subdirectories of ``directory``, except symbolic links to itself or to an ancestor."""
    ancestors = (directory.resolve(), *directory.resolve().parents)
    return (child for child in list_directory(directory) if child.is_dir() and child.resolve() not in ancestors)


def _detect_layout(directory: Path, entries: dict[str, Path]) -> Layout | None:
    """Return the dataset layout of ``directory``, or None if it directly contains no ground truth.

    ``entries`` maps the case-folded names in ``directory`` to their paths, as ``_index_entries_by_name`` returns them.
    """
    if "gt" in entries and "turb" in entries:
        return "parallel_trees" if entries["gt"].is_dir() and entries["turb"].is_dir() else "single_scene"
    if "gt" in entries and entries["gt"].is_dir() and list_sources(directory):
        return "otis"
    return "realatm" if entries.keys() & {"frames", "video"} and entries.keys() & {"truth", "reference"} else None


def find_paired_directory(root: Path) -> Path | None:
    """Return the first directory, depth first from ``root``, with degraded data and its ground truth, or None."""
    if not root.is_dir():
        return None
    if _detect_layout(root, _index_entries_by_name(root)):
        return root
    return next(filter(None, map(find_paired_directory, _iterate_subdirectories(root))), None)


def reject_paired_dataset(root: Path, option_name: str) -> None:
    """Raise ``InputError`` if ``root`` contains a paired dataset, whose degraded frames would be used as targets.

    ``option_name`` is the setting that supplied ``root``, for the error message.
    """
    if directory := find_paired_directory(root):
        raise InputError(
            f"{option_name} must contain only sharp images, but {directory} contains degraded frames and their ground "
            "truth; train on it with data.pairs=DIRECTORY, or pass only its ground truth directory"
        )


def _discover_cases(directory: Path) -> Iterator[tuple[Path, Source, Source | None, bool]]:
    """Yield ``(path, source, ground_truth, needs_alignment)`` for each input under ``directory``, recursively.

    ``path`` determines the name of the :class:`Case`, and the other values are its fields.
    """
    entries = _index_entries_by_name(directory)
    layout = _detect_layout(directory, entries)
    input_path = entries.get("frames") or entries.get("video")
    if layout == "parallel_trees":
        for source, ground_truth in _match_parallel_trees(entries["turb"], entries["gt"]):
            yield source.path, source, ground_truth, False
    elif layout == "single_scene":
        # Heat Chamber's ground truth is a separate recording. ATSyn's, which comes with blur/, is pixel-aligned.
        yield directory, open_single_scene(entries["turb"]), find_single_source(entries["gt"]), "blur" not in entries
    elif layout == "otis":
        yield directory, _open_frame_directory(directory), find_single_source(entries["gt"]), True
    elif input_path and layout:
        ground_truth_path = entries.get("truth") or entries["reference"]
        yield directory, open_single_scene(input_path), open_single_scene(ground_truth_path), "truth" not in entries
    elif input_path and entries.keys() <= {"frames", "video", "peer", "words"}:
        yield directory, open_single_scene(input_path), None, False
    else:
        yield from ((source.path, source, None, False) for source in list_sources(directory))
        for child in _iterate_subdirectories(directory):
            yield from _discover_cases(child)


def find_cases(root: Path) -> list[Case]:
    """Return one case per input in the file or directory ``root``, named by its path relative to ``root``."""
    sources = find_sources(root)  # raises InputError for a missing or empty path
    if not root.is_dir():
        return [Case(root.name, sources[0])]
    cases = []
    for path, source, ground_truth, needs_alignment in _discover_cases(root):
        name = root.resolve().name if path == root else path.relative_to(root).as_posix()
        cases.append(Case(name, source, ground_truth, needs_alignment))
    return cases
