"""The interface to Hydra's sweepers: the checks on their settings, and the score that a job returns."""

import math
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig

from realatm.errors import InputError
from realatm.metrics.directions import parse_score_key
from realatm.run_format import read_run_record
from realatm.training.cluster import count_devices


def is_sequential_sweep(hydra_config: Any) -> bool:
    """Return whether ``hydra_config``, the ``hydra`` config node, runs several jobs in turn in this process."""
    return hydra_config.mode == RunMode.MULTIRUN and hydra_config.launcher._target_.endswith(".BasicLauncher")


def get_worst_score(best_by: str) -> float:
    """Return the infinity that ranks last by the score ``best_by``. A NaN would abort Optuna's sweeper."""
    return -parse_score_key(best_by)[1] * math.inf


def read_best_score(run_directory: Path, best_by: str) -> float:
    """Return the best ``best_by`` score of a finished run, or the worst score if the run has no numeric one."""
    score = read_run_record(run_directory).get("best", {}).get("score", math.nan)
    return get_worst_score(best_by) if math.isnan(score) else score


def validate_sweeper(hydra_config: Any, config: DictConfig) -> None:
    """Raise ``InputError`` if the sweeper in ``hydra_config`` would give a wrong result for the job's ``config``."""
    if hydra_config.mode != RunMode.MULTIRUN or hydra_config.sweeper._target_.endswith(".BasicSweeper"):
        return
    rank_count = count_devices(config.trainer.devices) * config.trainer.num_nodes
    if rank_count > 1 and is_sequential_sweep(hydra_config):
        raise InputError(
            f"each of the {rank_count} ranks would run its own {hydra_config.sweeper._target_.rpartition('.')[2]} and "
            "train with different settings; set trainer.devices=1"
        )
    if (direction := hydra_config.sweeper.get("direction")) is not None:
        expected_direction = "maximize" if parse_score_key(config.best_by)[1] > 0 else "minimize"
        if (direction := getattr(direction, "name", direction)) != expected_direction:
            raise InputError(
                f"hydra.sweeper.direction is {direction}, which does not select the best {config.best_by}; "
                f"add hydra.sweeper.direction={expected_direction}"
            )
