"""Matches the saved outputs of an external method to a dataset's scenes, by name."""

from collections import defaultdict
from pathlib import Path

from realatm.data.layouts import Case, open_single_scene
from realatm.errors import InputError
from realatm.evaluation.score_file import normalize_name
from realatm.media.sources import Source, find_sources

LAYOUT_COMPONENT_NAMES = ("turb", "frames", "video")
"""Path components that belong to a dataset layout, and do not identify a scene."""
SceneKey = tuple[str, ...]


def _compute_path_key(relative_path: Path, is_file: bool) -> SceneKey:
    """Return the normalized components of ``relative_path``, except ``LAYOUT_COMPONENT_NAMES``.

    If ``is_file``, the suffix of the last component is removed.
    """
    parts = (relative_path.with_suffix("") if is_file else relative_path).parts
    return tuple(part for part in map(normalize_name, parts) if part not in LAYOUT_COMPONENT_NAMES)


def _compute_case_key(case: Case) -> SceneKey:
    """Return the normalized path components of ``case.name``, without layout directories or a file suffix."""
    relative_path = Path(case.name)
    return _compute_path_key(relative_path, case.source.path.is_file() and relative_path.name == case.source.path.name)


def _group_paths_by_key(root: Path, sources: list[Source]) -> dict[SceneKey, list[Path]]:
    """Return the files of ``sources`` and their directories, by the path key relative to ``root``.

    Where nested paths have the same key, such as ``a`` and ``a/frames``, only the innermost is included.
    """
    paths = {path for source in sources for path in (source.path, source.path.parent, *source.files)}
    paths_by_key = defaultdict(list)
    for path in sorted(paths - {root, root.parent}):
        paths_by_key[_compute_path_key(path.relative_to(root), path.is_file())].append(path)
    return {
        key: [path for path in group if not any(path in other.parents for other in group)]
        for key, group in paths_by_key.items()
    }


def find_results(root: Path, cases: list[Case]) -> dict[str, Source]:
    """Return the saved output under ``root`` of each case that has one, by case name.

    An output is a video, a frame directory or an image with the scene's name. The output's path may omit the scene's
    leading directories, provided that the match is unambiguous.
    """
    sources = find_sources(root)
    paths_by_key = _group_paths_by_key(root, sources) if root.is_dir() else {}
    case_keys = {case.name: _compute_case_key(case) for case in cases}
    full_keys = set(case_keys.values())
    case_names_by_path: dict[Path, str] = {}
    for name, key in case_keys.items():
        key_suffixes = [key, *(key[start:] for start in range(1, len(key)) if key[start:] not in full_keys)]
        paths = next((paths_by_key[suffix] for suffix in key_suffixes if suffix in paths_by_key), [])
        if len(paths) > 1:
            raise InputError(f"results {paths[0]} and {paths[1]} both match scene {name}; move or rename one")
        for path in paths:
            if case_names_by_path.setdefault(path, name) != name:
                raise InputError(
                    f"result {path} matches both scenes {case_names_by_path[path]} and {name}; "
                    "use the scene's full relative path"
                )
    if case_names_by_path:
        return {name: open_single_scene(path) for path, name in case_names_by_path.items()}
    if len(cases) == 1 and [source.path for source in sources] == [root]:  # a single file or frame directory
        return {cases[0].name: sources[0]}
    example = "/".join(case_keys[cases[0].name]) or cases[0].name
    raise InputError(f"no path in {root} matches a scene name; name its videos, directories or images like {example}")
