"""Training, validation and test splits of a paired dataset.

A case is one degraded input with its ground truth. Several cases can show the same scene, and they are kept in one
split.
"""

import hashlib
import logging
import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from realatm.data.layouts import Case, find_cases
from realatm.errors import InputError

log = logging.getLogger(__name__)
SPLIT_DIRECTORY_PATTERNS = {"test": "test(ing)?", "val": "val(id|idation)?", "train": "train(ing)?"}
"""Regular expressions by split name. A directory belongs to a split if a word of its name matches the expression."""
GROUND_TRUTH_HASH_BYTES = 1 << 20
"""The number of bytes at the start of a ground truth file that are hashed to detect copies of that file."""


def find_paired_cases(root: Path) -> list[Case]:
    """Return the cases under ``root`` that have ground truth, and log a warning about the others."""
    cases = find_cases(root)
    paired_cases = [case for case in cases if case.ground_truth]
    if not paired_cases:
        raise InputError(
            f"{root} contains no input with ground truth; use directories turb/ and gt/ with matching file names"
        )
    if unpaired_names := [case.name for case in cases if not case.ground_truth]:
        suffix = " and more" if len(unpaired_names) > 5 else ""
        log.warning("Skipping inputs without ground truth: %s%s", ", ".join(unpaired_names[:5]), suffix)
    return paired_cases


def _parse_split_name(directory_name: str) -> str | None:
    """Return the split that a word of ``directory_name`` names, such as ``test`` for ``test_static``, or None."""
    words = re.split(r"[\W_]+", directory_name.casefold())
    for split_name, pattern in SPLIT_DIRECTORY_PATTERNS.items():
        if any(re.fullmatch(pattern, word) for word in words):
            return split_name
    return None


def _get_predefined_split_name(case: Case) -> str | None:
    """Return the split named by a parent directory of ``case``, such as ``test`` for ``test/``, or None."""
    return next(filter(None, map(_parse_split_name, case.name.split("/")[:-1])), None)


def _compute_scene_key(case: Case) -> Path | bytes:
    """Return a key that is equal for all cases of one scene.

    If the input is a single image whose directory is not named ``turb`` or after a split, the key is that directory.
    Otherwise it is the SHA-256 digest of the first ``GROUND_TRUTH_HASH_BYTES`` of the first ground truth file.
    """
    assert case.ground_truth is not None
    directory = case.source.path.parent
    is_single_image = case.source.files == (case.source.path,)
    if is_single_image and directory.name.casefold() != "turb" and not _parse_split_name(directory.name):
        return directory
    with (case.ground_truth.files or [case.ground_truth.path])[0].open("rb") as file:
        return hashlib.sha256(file.read(GROUND_TRUTH_HASH_BYTES)).digest()


def split_cases(root: Path, held_out_fraction: float, seed: int, needs_test_split: bool) -> dict[str, list[Case]]:
    """Return the paired cases under ``root`` by split name: ``train``, ``val`` and ``test``.

    The dataset's predefined validation and test directories take precedence. Otherwise validation and, with
    ``needs_test_split``, test each get a ``held_out_fraction`` of the remaining scenes, sampled with ``seed``.
    """
    splits: dict[str, list[Case]] = {"train": [], "val": [], "test": []}
    cases = find_paired_cases(root)
    for case in cases:
        if (split_name := _get_predefined_split_name(case)) in ("val", "test"):
            splits[split_name].append(case)
    held_out_keys = {_compute_scene_key(case) for case in splits["val"] + splits["test"]}
    cases_by_scene = defaultdict(list)
    for case in cases:
        if (scene_key := _compute_scene_key(case)) not in held_out_keys:
            cases_by_scene[scene_key].append(case)
    scenes = list(cases_by_scene.values())
    remaining_scenes = [scenes[index] for index in np.random.default_rng(seed).permutation(len(scenes))]
    for split_name in ("val", "test") if needs_test_split else ("val",):
        if not splits[split_name]:
            requested_count = max(round(held_out_fraction * len(scenes)), 1)
            scene_count = max(min(requested_count, len(remaining_scenes) - 1), 0)  # leave one scene for training
            splits[split_name] = [case for scene in remaining_scenes[:scene_count] for case in scene]
            remaining_scenes = remaining_scenes[scene_count:]
    splits["train"] = [case for scene in remaining_scenes for case in scene]
    if not (splits["train"] and splits["val"]):
        raise InputError(
            f"{root} has too few scenes: training and validation each need 1, and {len(scenes)} can be split; "
            "add scenes (a directory of images is one scene, and test/ directories are excluded from training)"
        )
    if needs_test_split and not splits["test"]:
        log.warning("%s has too few scenes for a separate test split, so the test uses the validation scenes", root)
        splits["test"] = splits["val"]
    return splits
