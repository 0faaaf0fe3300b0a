"""Training curves that compare Syn-ATM with Real-ATM, as a W&B workspace or as a local plot."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from realatm.evaluation.runs import Run, build_run_labels

_COMMON_LOSS_TERMS = ("adversarial", "reproduce", "kl", "reconstruction")
_TEACHER_LOSS_KEYS = [f"teacher/{term}" for term in ("pixel", "perceptual", "degradation", *_COMMON_LOSS_TERMS)]
_STUDENT_LOSS_KEYS = [f"student/{term}" for term in _COMMON_LOSS_TERMS]
LAMBDA_KEYS = ("adversarial", "reproduce_teacher", "vae", "degradation", "reproduce_student")
"""The keys of the ``loss`` config group that are the paper's λ1 to λ5."""
COMPARISON_KEYS = ("real/brisque", "real/piqe", "val/psnr", "val/ssim")
"""The scores of the paper's Tables 2 and 1."""
BASELINE_KEYS = {key: [key.replace("/", "/input_"), key.replace("/", "/noise_")] for key in COMPARISON_KEYS[:2]}
"""By score, the keys of the raw frames and of the noise control, which are plotted with that score."""
TABLE_KEYS = ("table1", "table2", "scores")
COMMAND_TABLE_KEYS = ("paper/table1", "paper/table2", "paper/table3", "evaluation", "identification")
"""The tables that ``realatm tables``, ``evaluate`` and ``identify`` log."""
SECTIONS = {
    "Simulated validation": ["val/psnr", "val/ssim", "val/vgg", "val/latent_gain"],
    "Real validation": ["real/brisque", "real/piqe", "real/edge_gain", "real/added_noise", "real/colour_drift"],
    "Teacher": [*_TEACHER_LOSS_KEYS, "teacher/discriminator"],
    "Student": [*_STUDENT_LOSS_KEYS, "student/discriminator"],
    "Gradient norms": [f"gradient/{key}" for key in (*_TEACHER_LOSS_KEYS, *_STUDENT_LOSS_KEYS)],
}
"""The logged keys that each section of the dashboard plots."""
Y_AXIS_LABELS = {
    "val/psnr": "PSNR (dB)",
    "val/ssim": "SSIM",
    "val/vgg": "VGG distance",
    "val/latent_gain": "Cost of a wrong latent (dB)",
    "real/brisque": "BRISQUE",
    "real/piqe": "PIQE",
    "real/edge_gain": "Edge slope, output / input",
    "real/added_noise": "Grey levels",
    "real/colour_drift": "Grey levels",
}
SUBPLOT_COLUMN_COUNT = 5
LINE_STYLES = ("-", "--", ":", "-.")
LEGEND_WIDTH_CHARACTERS = 200
GLOBAL_STEP_KEY = "trainer/global_step"


def build_workspace(entity: str, project: str) -> Any:
    """Return an unsaved workspace for ``project`` of the W&B user or team ``entity``, with runs grouped by name."""
    import wandb_workspaces.reports.v2 as reports
    import wandb_workspaces.workspaces as workspaces

    lambda_columns = [
        reports.ParallelCoordinatesPlotColumn(reports.Config(f"loss.{key}"), f"λ{number} {key}")
        for number, key in enumerate(LAMBDA_KEYS, 1)
    ]
    score_columns = [reports.ParallelCoordinatesPlotColumn(reports.SummaryMetric(key)) for key in COMPARISON_KEYS]
    panels_by_section: dict[str, Any] = {
        "Syn-ATM against Real-ATM": [
            reports.BarPlot(title=key, metrics=[key, *BASELINE_KEYS.get(key, [])]) for key in COMPARISON_KEYS
        ],
        "Loss weights": [reports.ParallelCoordinatesPlot(lambda_columns + score_columns, "λ1 to λ5, and the scores")],
        "Images": [reports.MediaBrowser(title=key, media_keys=[key]) for key in ("panels/simulated", "panels/real")],
        "Tables": [reports.WeavePanelSummaryTable(table_name=key) for key in (*TABLE_KEYS, *COMMAND_TABLE_KEYS)],
    }
    panels_by_section |= {
        name: [reports.LinePlot(title=key, x=GLOBAL_STEP_KEY, y=[key, *BASELINE_KEYS.get(key, [])]) for key in keys]
        for name, keys in SECTIONS.items()
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="Syn-ATM against Real-ATM",
        sections=[
            workspaces.Section(name=name, panels=panels, is_open=True) for name, panels in panels_by_section.items()
        ],
        runset_settings=workspaces.RunsetSettings(groupby=[workspaces.Config("name")]),
    )


def _get_y_axis_label(key: str) -> str:
    return Y_AXIS_LABELS.get(key) or ("Gradient norm" if key.startswith("gradient/") else "Unweighted loss")


def plot_curves(runs: list[Run], output_path: Path) -> None:
    """Save a figure with one subplot per key of ``SECTIONS``, and one line per run."""
    keys = [key for section in SECTIONS.values() for key in section]
    curves_per_run = [run.read_curves() for run in runs]
    figure = Figure((18, 17), layout="constrained")
    for subplot_number, key in enumerate(keys, 1):
        axes = figure.add_subplot(-(-len(keys) // SUBPLOT_COLUMN_COUNT), SUBPLOT_COLUMN_COUNT, subplot_number)
        axes.set(title=key, xlabel="Iteration", ylabel=_get_y_axis_label(key))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        for run_index, curves in enumerate(curves_per_run):
            steps = sorted(curves.get(key, {}))
            line_style = LINE_STYLES[run_index // 10 % len(LINE_STYLES)]  # the color cycle repeats after ten lines
            axes.plot(steps, [curves[key][step] for step in steps], f".{line_style}", markersize=3, linewidth=1)
    labels = build_run_labels(runs)
    legend_column_count = max(LEGEND_WIDTH_CHARACTERS // (max(map(len, labels)) + 8), 1)
    for text in figure.legend(axes.lines, labels, loc="outside upper center", ncols=legend_column_count).get_texts():
        text.set_parse_math(False)
    figure.savefig(output_path, dpi=90)
