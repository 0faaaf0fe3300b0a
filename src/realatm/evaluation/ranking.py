"""Ranks training runs by a logged score, averaged over the runs that differ only in their seed."""

import math
import statistics
from collections import defaultdict
from typing import Any

from realatm.errors import InputError
from realatm.evaluation.runs import Run, find_differing_settings
from realatm.evaluation.tables import Table
from realatm.metrics.directions import parse_score_key

SCORE_COLUMN_KEYS = ("val/psnr", "val/ssim", "real/brisque", "real/piqe", "real/added_noise")
GROUPING_IGNORED_KEYS = ("seed", "logger", "checkpoint_every", "keep_every", "best_by", "data.workers")
"""The config keys and sections that may differ between the runs that are averaged in one row."""
MAX_SETTING_COLUMN_COUNT = 5  # enough for a sweep of all five loss weights
MAX_NOTED_SETTING_COUNT = 10


def _read_final_scores(run: Run) -> dict[str, float]:
    """Return the last logged value of each key where that is finite, or ``{}`` if ``run`` has not finished."""
    if "test/psnr" not in (scores := run.read_scores()):
        return {}
    last_values = {key: curve[max(curve)] for key, curve in run.read_curves().items() if key != "step"}
    return {key: value for key, value in (scores | last_values).items() if math.isfinite(value)}


def _select_setting_columns(settings_per_row: list[dict[str, Any]]) -> list[str]:
    """Return the keys of up to ``MAX_SETTING_COLUMN_COUNT`` settings that distinguish the rows.

    If there are more settings, those that change together, such as the settings of one preset, get one column.
    """
    if len(keys := list(settings_per_row[0])) <= MAX_SETTING_COLUMN_COUNT:
        return keys
    keys_by_partition: dict[tuple[int, ...], str] = {}
    for key in keys:
        values = [repr(settings[key]) for settings in settings_per_row]
        keys_by_partition.setdefault(tuple(map(values.index, values)), key)
    return list(keys_by_partition.values())[:MAX_SETTING_COLUMN_COUNT]


def _format_mean(values: list[float]) -> str:
    """Return a table cell with the mean of ``values`` and, for several, their standard deviation on a second line."""
    if not values:
        return ""
    return f"{statistics.mean(values):.4f}" + (f"\n±{statistics.stdev(values):.4f}" if len(values) > 1 else "")


def build_ranking_table(runs: list[Run], score_spec: str) -> Table:
    """Return the finished ``runs``, best first by ``score_spec``: a logged key, ``min:KEY`` or ``max:KEY``."""
    scores = {run: _read_final_scores(run) for run in runs}
    sort_key, sign = parse_score_key(score_spec)
    if not (ranked_runs := [run for run in runs if sort_key in scores[run]]):
        available_keys = ", ".join(sorted({key for run_scores in scores.values() for key in run_scores})) or "none yet"
        raise InputError(f"no finished run has the score {sort_key}; available scores for --by: {available_keys}")
    settings_by_run, runs_by_settings = find_differing_settings(ranked_runs, GROUPING_IGNORED_KEYS), defaultdict(list)
    for run, settings in settings_by_run.items():
        runs_by_settings[repr(settings)].append(run)
    groups = sorted(
        runs_by_settings.values(), key=lambda group: -sign * statistics.mean(scores[run][sort_key] for run in group)
    )
    setting_keys = _select_setting_columns([settings_by_run[group[0]] for group in groups])
    score_keys = [key for key in dict.fromkeys([sort_key, *SCORE_COLUMN_KEYS]) if any(key in scores[r] for r in runs)]
    rows = [
        [
            ", ".join(run.name for run in group),
            *(settings_by_run[group[0]][key] for key in setting_keys),
            *(_format_mean([scores[run][key] for run in group if key in scores[run]]) for key in score_keys),
        ]
        for group in groups
    ]
    notes = []
    if len(groups) < len(ranked_runs):
        notes.append("A row of several runs has their mean and standard deviation over seeds.")
    if omitted_keys := [key for key in settings_by_run[ranked_runs[0]] if key not in setting_keys]:
        unlisted_count = len(omitted_keys) - MAX_NOTED_SETTING_COUNT
        remainder = f" and {unlisted_count} more settings" if unlisted_count > 0 else ""
        notes.append(f"The runs also differ in {', '.join(omitted_keys[:MAX_NOTED_SETTING_COUNT])}{remainder}.")
    if unranked_names := [run.name for run in runs if run not in ranked_runs]:
        notes.append(f"Unfinished, or without that score: {', '.join(unranked_names)}")
    title = f"Runs by {sort_key}, {'highest' if sign > 0 else 'lowest'} first"
    return Table(title, ["Run", *setting_keys, *score_keys], rows, notes)
