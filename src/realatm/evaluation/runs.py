"""Reads the settings, scores and logged metrics of training runs."""

import csv
import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from realatm.errors import InputError
from realatm.media.sources import get_natural_sort_key
from realatm.run_format import read_run_record
from realatm.runtime import flatten_config
from realatm.training.migrations import read_run_settings


@dataclass(frozen=True)
class Run:
    """A read-only view of a training run's directory, with a display name."""

    name: str
    directory: Path

    def __post_init__(self) -> None:
        read_run_record(self.directory)  # rejects a newer run format

    def read_settings(self) -> dict[str, Any]:
        """Return the run's config, flattened to dotted keys."""
        return flatten_config(read_run_settings(self.directory))

    def read_scores(self) -> dict[str, float]:
        """Return the scores in ``scores.json`` by key, such as ``val/psnr``, or ``{}`` if that file does not exist."""
        path = self.directory / "scores.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def read_curves(self) -> dict[str, dict[int, float]]:
        """Return the logged values by key, then by iteration. An iteration that was repeated has its last value."""
        curves: dict[str, dict[int, float]] = defaultdict(dict)
        for version_directory in sorted(self.directory.glob("metrics/*"), key=get_natural_sort_key):
            for path in version_directory.glob("metrics.csv"):
                for row in csv.DictReader(path.read_text().splitlines()):
                    for key, value in row.items():
                        if value:
                            curves[key][int(row["step"])] = float(value)
        return dict(curves)


def find_runs(root: Path) -> list[Run]:
    """Return the runs in or below ``root``, in natural sort order and named by their relative paths."""
    directories = sorted(
        (path.parent for path in root.rglob("config.yaml") if (path.parent / "train.log").exists()),
        key=get_natural_sort_key,
    )
    if not directories:
        raise InputError(f"{root} contains no training runs; pass a run directory or a sweep directory")
    return [Run(path.name if path == root else path.relative_to(root).as_posix(), path) for path in directories]


def find_differing_settings(runs: list[Run], ignored_keys: tuple[str, ...] = ()) -> dict[Run, dict[str, Any]]:
    """Return each run's values of the settings that differ among ``runs``, by dotted key.

    The output directory and ``ignored_keys``, which are dotted keys or top-level sections, are omitted.
    """
    settings_by_run = {run: run.read_settings() for run in runs}
    keys = dict.fromkeys(key for settings in settings_by_run.values() for key in settings)
    keys = {key: None for key in keys if {key, key.partition(".")[0]}.isdisjoint(("out", *ignored_keys))}
    differing_keys = [
        key for key in keys if len({repr(settings.get(key)) for settings in settings_by_run.values()}) > 1
    ]
    return {run: {key: settings.get(key) for key in differing_keys} for run, settings in settings_by_run.items()}


def build_run_labels(runs: list[Run]) -> list[str]:
    """Return each run's name. A sweep names its runs by number, so their labels also list the swept settings."""
    runs_by_sweep = defaultdict(list)
    for run in runs:
        if run.directory.name.isdigit():
            runs_by_sweep[run.directory.parent].append(run)
    swept_settings = {
        run: settings
        for sweep_runs in runs_by_sweep.values()
        for run, settings in find_differing_settings(sweep_runs).items()
    }
    descriptions = (", ".join(f"{key}={value}" for key, value in swept_settings.get(run, {}).items()) for run in runs)
    return [f"{run.name}: {text}" if text else run.name for run, text in zip(runs, descriptions, strict=True)]
