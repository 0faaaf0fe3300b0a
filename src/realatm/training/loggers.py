"""Metric loggers: always CSV, plus W&B or TensorBoard as the ``logger`` config group selects."""

import os
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger

from realatm.errors import require_extra

WANDB_EXIT_CODES = {"finished": 0, "failed": 1, "stopped": 255}  # W&B displays 255 as "killed"


def create_loggers(run_directory: Path, run_id: str, iteration: int, settings: dict[str, Any]) -> list[Logger]:
    """Return the loggers for a run that starts or resumes at ``iteration``.

    ``run_id`` is the W&B ID, which is constant across resumptions. ``settings`` is the ``logger`` config group.
    """
    loggers: list[Logger] = [CSVLogger(run_directory, "metrics")]
    if settings.get("tensorboard"):
        require_extra("tensorboard", "tensorboard")
        # purge_step discards the events that an earlier attempt logged after its last checkpoint.
        options = {"version": "", "default_hp_metric": False, "purge_step": iteration + 1}
        loggers.append(TensorBoardLogger(run_directory, "tensorboard", **options))  # type: ignore[arg-type]
    if (wandb_settings := settings.get("wandb")) is not None:
        if wandb_settings["offline"]:
            os.environ["WANDB_ERROR_REPORTING"] = "false"
        run_name = f"{run_directory.parent.name}/{run_directory.name}"
        loggers.append(WandbLogger(**{"save_dir": run_directory, "name": run_name, "id": run_id} | wandb_settings))
    return loggers


def flush_loggers(loggers: Iterable[Logger]) -> None:
    """Write buffered CSV and TensorBoard records to disk. W&B's service process flushes its own."""
    for logger in loggers:
        logger.save()
        if isinstance(logger, TensorBoardLogger):
            logger.experiment.flush()


def get_sync_command(run_directory: Path, settings: dict[str, Any]) -> str | None:
    """Return the shell command that uploads an offline W&B run, or ``None`` if the ``logger`` settings create none."""
    wandb_settings = settings.get("wandb")
    if wandb_settings is None or not wandb_settings["offline"]:
        return None
    # Without a path, `wandb sync` searches only ./wandb.
    return shlex.join(["wandb", "sync", str(Path(wandb_settings.get("save_dir", run_directory)) / "wandb")])


def finalize_loggers(loggers: Iterable[Logger], status: str) -> None:
    """Finish the W&B run with ``status``, a key of ``WANDB_EXIT_CODES``, so that a sweep's next job gets a new run."""
    if any(isinstance(logger, WandbLogger) for logger in loggers):
        import wandb

        wandb.finish(exit_code=WANDB_EXIT_CODES[status])
