"""Hydra sweeps: diverged jobs on one and two ranks, the score that a job returns, and the checks on a sweeper."""

import json
import math
import os
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from fixtures import compose_config, run_training_process
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import OmegaConf

from realatm import InputError, train
from realatm.evaluation.runs import Run
from realatm.training.sweeps import validate_sweeper

INSTRUMENTED_SCRIPT = [str(Path(__file__).with_name("instrumented_training.py"))]


class ScoreRecorder(Callback):
    """Appends the value that each job returns to its sweeper to ``scores``."""

    scores = None

    def on_job_end(self, config, job_return, **_):
        self.scores.append(job_return.return_value)


def read_statuses(sweep_directory):
    return [json.loads(path.read_text())["status"] for path in sorted(sweep_directory.glob("*/run.json"))]


def test_diverged_jobs_fail_alone_and_other_jobs_return_their_best_score(tiny_overrides, tmp_path, monkeypatch, capsys):
    scores = []
    monkeypatch.setattr(ScoreRecorder, "scores", scores)
    monkeypatch.setattr("logging.config.dictConfig", lambda _: None)  # Hydra would replace pytest's log handlers
    overrides = [*tiny_overrides, "schedule.rate=1e30,1e-3,1e20", "best_by=val/psnr", f"out={tmp_path}"]
    callback_override = f"+hydra.callbacks.recorder._target_={__name__}.ScoreRecorder"
    monkeypatch.setattr(sys, "argv", ["realatm-train", "-m", callback_override, *overrides])
    with patch.dict(os.environ), pytest.raises(SystemExit) as exit_info:
        train.main()
    assert exit_info.value.code == 1 and read_statuses(tmp_path) == ["failed", "finished", "failed"]
    for job_index, line in zip((0, 2), capsys.readouterr().err.splitlines()[-2:], strict=True):
        assert line.startswith(f"realatm-train: job {job_index} diverged, in {tmp_path / str(job_index)}: ")
    best_psnr = max(Run("", tmp_path / "1").read_curves()["val/psnr"].values())
    assert scores == pytest.approx([-math.inf, best_psnr, -math.inf])


def test_two_rank_sweep_continues_after_nan_loss_on_one_rank(tiny_overrides, tmp_path, monkeypatch):
    monkeypatch.setenv("NAN_LOSS_RANK", "1")
    sweep = ["-m", "trainer=ddp", "loss.vae=0.3,0.1", "seed=0,1", "schedule.epochs=1", f"out={tmp_path}"]
    result = run_training_process(*tiny_overrides, *sweep, script=INSTRUMENTED_SCRIPT)
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    assert read_statuses(tmp_path) == ["failed", "failed", "finished", "finished"]
    assert result.stderr.count("diverged, in") == result.stderr.count("teacher/kl became nan at iteration 1") == 2
    rank_0, rank_1 = (json.loads((tmp_path / "3" / f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert rank_0["weights"] == rank_1["weights"] and rank_0["vae"] == rank_1["vae"] == 0.1


@pytest.mark.parametrize(
    ("direction", "overrides", "expected_message"),
    [
        ("minimize", [], "add hydra.sweeper.direction=maximize"),
        ("maximize", ["best_by=val/vgg"], "add hydra.sweeper.direction=minimize"),
        ("maximize", ["trainer=ddp"], "2 ranks would run its own OptunaSweeper"),
    ],
)
def test_adaptive_sweeper_rejects_wrong_direction_and_multiple_ranks(direction, overrides, expected_message):
    hydra_config = OmegaConf.create(
        {
            "mode": RunMode.MULTIRUN,
            "launcher": {"_target_": "hydra._internal.core_plugins.basic_launcher.BasicLauncher"},
            "sweeper": {"_target_": "hydra_plugins.hydra_optuna_sweeper.optuna_sweeper.OptunaSweeper"},
        }
    )
    hydra_config.sweeper.direction = "maximize"
    validate_sweeper(hydra_config, compose_config())
    hydra_config.sweeper.direction = direction
    with pytest.raises(InputError, match=expected_message):
        validate_sweeper(hydra_config, compose_config(*overrides))
