"""Aggregates per-clip scores, and writes them as tables, JSON, CSV and a self-contained HTML page."""

import base64
import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2

from realatm.evaluation import tables
from realatm.evaluation.intervals import MIN_CLIP_COUNT, Estimate, Scores, subtract_scores, summarize_scores
from realatm.evaluation.scoring import MetricColumn, SceneResult
from realatm.evaluation.tables import Table, write_csv
from realatm.metrics.noise_control import NOISE_CONTROL, RAW_INPUT

OUTPUT_FILES = ("report.html", "scores.json", "scores.csv", *tables.OUTPUT_FILES)
MAX_THUMBNAIL_SCENE_COUNT = 24


def _add_paired_differences(scores_by_method: dict[str, Scores], first_model: str) -> dict[str, Scores]:
    """Return ``scores_by_method`` with paired differences appended.

    The differences are the method ``first_model`` minus the input, and each other method minus ``first_model``.
    The variance between scenes far exceeds that between methods, so only paired differences can separate methods.
    """
    scores_by_row = dict(scores_by_method)
    for label, scores in scores_by_method.items():
        if label not in (RAW_INPUT, NOISE_CONTROL):
            baseline = RAW_INPUT if label == first_model else first_model
            scores_by_row[f"{label} minus {baseline}"] = subtract_scores(scores, scores_by_method[baseline])
    return scores_by_row


def _format_estimate(estimate: Estimate | None, decimals: int) -> str:
    """Return a cell with the mean to ``decimals`` digits and its interval on a second line, or ``""`` for None."""
    if estimate is None:
        return ""
    low, high = estimate["low"], estimate["high"]
    interval = "" if low is None else f"\n[{low:z.{decimals}f}, {high:z.{decimals}f}]"
    return f"{estimate['mean']:z.{decimals}f}{interval}"


def _build_coverage_notes(scores_by_method: dict[str, Scores], columns: dict[str, MetricColumn]) -> list[str]:
    """Return a note for each metric or method whose mean covers only a subset of the clips."""
    notes = []
    clip_count = len(scores_by_method[RAW_INPUT])
    for name, column in columns.items():
        scored_clips = {
            label: {clip for clip in scores if name in scores[clip]} for label, scores in scores_by_method.items()
        }
        if 0 < len(scored_clips[RAW_INPUT]) < clip_count:
            notes.append(f"{column.name} covers {len(scored_clips[RAW_INPUT])} of the clips.")
        for label, scores in scores_by_method.items():
            if scored_clips[label] and scored_clips[label] != scored_clips[RAW_INPUT] & scores.keys():
                notes.append(f"For {label}, {column.name} covers {len(scored_clips[label])} of the clips.")
    if incomplete_methods := [label for label, scores in scores_by_method.items() if len(scores) < clip_count]:
        notes.append(f"Some clips have no result from {', '.join(incomplete_methods)}, so compare the difference rows.")
    return notes


def _build_summary_table(
    scores_by_row: dict[str, Scores], summary: dict[str, Any], columns: dict[str, MetricColumn], notes: list[str]
) -> Table:
    """Return the table of means, with ``notes``. ``summary`` has the estimates by row label, then by metric name."""
    estimates = [estimate for row in summary.values() for estimate in row.values()]
    clip_count = len(scores_by_row[RAW_INPUT])
    title = f"Means over {clip_count} clips" if clip_count > 1 else "Scores of one clip"
    if any(estimate["low"] is not None for estimate in estimates):
        title += ", with 95% intervals"
    if any(estimate["clips"] < MIN_CLIP_COUNT for estimate in estimates):
        notes = [
            f"A mean over fewer than {MIN_CLIP_COUNT} clips has no interval, and cannot show a significant difference.",
            *notes,
        ]
    rows = [
        [
            label,
            len(scores),
            *(_format_estimate(summary[label].get(name), column.decimals) for name, column in columns.items()),
        ]
        for label, scores in scores_by_row.items()
    ]
    return Table(title, ["", "Clips", *(column.heading for column in columns.values())], rows, notes)


def _render_html(**context: Any) -> str:
    """Return ``report.html`` rendered with ``context``, with text escaped and images embedded as data URLs."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader("realatm.evaluation", "."), autoescape=True)
    environment.filters["to_data_url"] = lambda png: "data:image/png;base64," + base64.b64encode(png).decode()
    return environment.get_template("report.html").render(context, input_label=RAW_INPUT)


def write_report(
    output_directory: Path,
    scenes: Iterable[SceneResult],
    columns: dict[str, MetricColumn],
    notes: list[str],
    provenance: dict[str, Any],
) -> Table:
    """Create ``output_directory``, write ``OUTPUT_FILES`` into it, and return the summary table.

    Args:
        columns: The candidate columns by metric name. Those without any score are omitted.
        notes: Messages to display below the table.
        provenance: The versions, options and hashes to record. Its keys ``models`` and ``results`` order the rows.
    """
    labels = [RAW_INPUT, NOISE_CONTROL, *provenance["models"], *provenance["results"]]
    scores_by_method: dict[str, Scores] = {label: {} for label in labels}
    thumbnail_scenes: list[SceneResult] = []
    scene_names_by_note: dict[str, list[str]] = defaultdict(list)
    for scene in scenes:
        for label, scores in scene.scores.items():
            scores_by_method[label][scene.name] = scores
        for note in scene.notes:
            scene_names_by_note[note].append(scene.name)
        if len(thumbnail_scenes) < MAX_THUMBNAIL_SCENE_COUNT:
            thumbnail_scenes.append(scene)
    clip_rows = [
        {"clip": clip, "method": label} | scores_by_method[label][clip]
        for clip in scores_by_method[RAW_INPUT]
        for label in labels
        if clip in scores_by_method[label]
    ]
    columns = {name: column for name, column in columns.items() if any(name in row for row in clip_rows)}
    notes = _build_coverage_notes(scores_by_method, columns) + notes
    notes += [
        f"{names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}: {note}"
        for note, names in scene_names_by_note.items()
    ]
    scores_by_row = _add_paired_differences(scores_by_method, labels[2])
    summary = {label: summarize_scores(scores) for label, scores in scores_by_row.items()}
    table = _build_summary_table(scores_by_row, summary, columns, notes)

    output_directory.mkdir()
    table.write_files(output_directory)
    report = {"summary": summary, "clips": clip_rows, "notes": table.notes, "provenance": provenance}
    (output_directory / "scores.json").write_text(json.dumps(report, indent=1))
    header = ["clip", "method", *columns]
    write_csv(output_directory / "scores.csv", [header, *([row.get(key, "") for key in header] for row in clip_rows)])
    html = _render_html(
        table=table, columns=columns, clip_rows=clip_rows, scenes=thumbnail_scenes, provenance=provenance
    )
    (output_directory / "report.html").write_text(html, "utf-8", "replace")
    return table
