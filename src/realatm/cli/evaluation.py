"""The handlers of ``realatm evaluate`` and ``realatm identify``."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from realatm.atomic_write import atomic_write, validate_report_directory
from realatm.data.layouts import find_cases
from realatm.errors import InputError
from realatm.evaluation import identification, report
from realatm.evaluation.backbones import load_backbone
from realatm.evaluation.external_results import find_results
from realatm.evaluation.scoring import Scorer
from realatm.evaluation.tables import Table
from realatm.evaluation.wandb_tables import log_tables
from realatm.metrics.noise_control import NOISE_CONTROL, RAW_INPUT
from realatm.networks.serialization import read_model
from realatm.provenance import compute_sha256, get_software_versions
from realatm.restoration.inference import select_device
from realatm.restoration.modelfile import find_model_file, locate_model
from realatm.restoration.restorer import Restorer
from realatm.runtime import keep_freed_memory

DEFAULT_MODELS = ["synatm", "realatm"]
NON_PROVENANCE_ARGUMENTS = (
    "command",
    "handler_module",
    "output",
    "overwrite",
    "models",
    "results",
    "wandb_mode",
    "wandb_project",
)
"""Arguments omitted from the provenance's ``settings``: they do not affect the scores, or have a separate key."""


def _parse_labeled_values(specs: list[str], reserved_labels: tuple[str, ...] = ()) -> dict[str, str]:
    """Return the values by label. Each of ``specs`` is ``LABEL=VALUE``, or a value that also serves as its label.

    A label must be unique, and must not be one of ``reserved_labels``.
    """
    pairs = [(spec, spec) if Path(spec).exists() or "=" not in spec else tuple(spec.split("=", 1)) for spec in specs]
    labels = [*reserved_labels, *(label for label, _ in pairs)]
    if len(set(labels)) < len(labels):
        raise InputError(f"duplicate label among {', '.join(labels)}; assign unique labels with LABEL=FILE")
    return dict(pairs)  # type: ignore[arg-type]


def _load_restorers(models: dict[str, str], arguments: Namespace) -> dict[str, Restorer]:
    """Return a restorer per label. ``--network`` values match by label, or by the model file's class name."""
    networks = _parse_labeled_values(arguments.networks)
    restorers = {}
    for label, model in models.items():
        stored_class_name = getattr(read_model(find_model_file(model))[0], "name", "")
        network = networks.get(label, networks.get(stored_class_name))
        restorers[label] = Restorer.load(model, arguments.device, network=network)
    return restorers


def _build_provenance(arguments: Namespace, models: dict[str, str]) -> dict[str, Any]:
    """Return the software versions, plus ``settings`` (the options) and ``models`` (name and SHA-256, by label)."""
    options = {name: value for name, value in vars(arguments).items() if name not in NON_PROVENANCE_ARGUMENTS}
    settings = {name: str(value) if isinstance(value, Path) else value for name, value in options.items()}
    return get_software_versions() | {
        "settings": settings | {"device": str(select_device(arguments.device))},
        "models": {
            label: {"model": model, "sha256": compute_sha256(locate_model(model))} for label, model in models.items()
        },
    }


def _log_table_if_requested(table: Table, key: str, arguments: Namespace) -> None:
    """With ``--wandb`` or ``--wandb-online``, log ``table`` under ``key`` to a run next to the output directory."""
    if arguments.wandb_mode:
        directory = arguments.output.resolve().parent
        log_tables({key: table}, arguments.command, directory, arguments.wandb_project, arguments.wandb_mode)


def run_evaluate_command(arguments: Namespace) -> None:
    """Score each model and external result on a dataset, write the report directory, and print the summary table."""
    keep_freed_memory()
    validate_report_directory(arguments.output, report.OUTPUT_FILES, arguments.overwrite)
    models = _parse_labeled_values(arguments.models or DEFAULT_MODELS, (RAW_INPUT, NOISE_CONTROL))
    result_paths = _parse_labeled_values(arguments.results, (RAW_INPUT, NOISE_CONTROL, *models))
    cases, restorers = find_cases(arguments.data), _load_restorers(models, arguments)
    external_results = {label: find_results(Path(path).expanduser(), cases) for label, path in result_paths.items()}
    provenance = _build_provenance(arguments, models) | {"results": result_paths}
    scorer = Scorer(
        arguments.frames, arguments.samples, arguments.fit, arguments.brisque, arguments.vgg, arguments.metrics
    )
    with atomic_write(arguments.output, arguments.overwrite) as temporary_path:
        scenes = scorer.score_cases(cases, restorers, external_results)
        table = report.write_report(temporary_path, scenes, scorer.columns, scorer.notes, provenance)
    table.print_table()
    print(arguments.output / "report.html")
    _log_table_if_requested(table, "evaluation", arguments)


def run_identify_command(arguments: Namespace) -> None:
    """Compute CMC curves from a gallery and probes or from score files, write them, and print the top-M table."""
    keep_freed_memory()
    validate_report_directory(arguments.output, identification.OUTPUT_FILES, arguments.overwrite)
    if bool(arguments.gallery) != bool(arguments.probes) or not (arguments.gallery or arguments.scores):
        raise InputError(
            f"--gallery is {arguments.gallery or 'missing'} and --probes is {arguments.probes or 'missing'}; "
            "pass both --gallery and --probes, or --scores"
        )
    models = _parse_labeled_values(arguments.models or DEFAULT_MODELS, (RAW_INPUT,)) if arguments.gallery else {}
    matrices = {
        label: identification.read_scores(Path(path), arguments.distances)
        for label, path in _parse_labeled_values(arguments.scores or [], (RAW_INPUT, *models) if models else ()).items()
    }
    restorers = _load_restorers(models, arguments)
    provenance = _build_provenance(arguments, models)
    if arguments.gallery:
        dataset = identification.IdentificationDataset(arguments.gallery, arguments.probes)
        embed_images = load_backbone(arguments.backbone, select_device(arguments.device))
        matrices |= dataset.compute_similarities(embed_images, restorers, arguments.frames, arguments.samples)
    with atomic_write(arguments.output, arguments.overwrite) as temporary_path:
        table = identification.write_results(temporary_path, matrices)
        (temporary_path / identification.PROVENANCE_FILE).write_text(json.dumps(provenance, indent=1))
    table.print_table()
    print(arguments.output / "cmc.png")
    _log_table_if_requested(table, "identification", arguments)
