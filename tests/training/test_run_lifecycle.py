"""Progress output, logs and saved models across interruptions, command-line errors, and cluster jobs."""

import json
import logging
import os
import signal
import sys
from importlib.metadata import version
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import wandb
from fixtures import compose_config, run_training_process
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from realatm import InputError, train
from realatm.evaluation.runs import Run
from realatm.provenance import compute_sha256
from realatm.training.callbacks import progress
from realatm.training.callbacks.checkpoints import TrainingInterrupted
from realatm.training.cluster import get_cluster_options
from realatm.training.module import RealATM


def read_run_json(run_directory):
    return json.loads((run_directory / "run.json").read_text())


@pytest.fixture(scope="module")
def resumed_run(tiny_overrides, tmp_path_factory):
    """A run of 9 iterations, resumed after SIGTERM in the 3rd and a crash in the 6th. SSIM is highest after the 3rd."""
    run = SimpleNamespace(
        directory=tmp_path_factory.mktemp("run"), wandb_ids=[], exit_codes=[], wandb_steps=set(), statuses=[]
    )
    config = compose_config(
        *tiny_overrides, "schedule.epochs=3", "logger=offline", "logger.tensorboard=true", "checkpoint_every=2"
    )
    training_step, compute_scores = RealATM.training_step, RealATM.compute_scores
    wandb_finish, wandb_log = wandb.finish, wandb.Run.log
    faults_by_iteration = {2: lambda: os.kill(os.getpid(), signal.SIGTERM), 5: lambda: 1 / 0}

    def run_step_with_faults(module, batch):
        faults_by_iteration.pop(module.iteration, lambda: None)()
        training_step(module, batch)

    def compute_decreasing_scores(module, x, y):
        return compute_scores(module, x, y) | {"ssim": torch.tensor(1 / module.iteration)}

    def record_exit_code(exit_code):
        run.wandb_ids.append(wandb.run.id)
        run.exit_codes.append(exit_code)
        wandb_finish(exit_code)

    def record_logged_step(wandb_run, data, **options):
        if "total/generator" in data:
            run.wandb_steps.add(data["trainer/global_step"])
        wandb_log(wandb_run, data, **options)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(RealATM, "training_step", run_step_with_faults)
        monkeypatch.setattr(RealATM, "compute_scores", compute_decreasing_scores)
        monkeypatch.setattr(wandb, "finish", record_exit_code)
        monkeypatch.setattr(wandb.Run, "log", record_logged_step)
        for expected_exception in (TrainingInterrupted, ZeroDivisionError):
            with pytest.raises(expected_exception):
                train.run_training(config, run.directory)
            run.statuses.append(read_run_json(run.directory)["status"])
        train.run_training(config, run.directory)
    run.record = read_run_json(run.directory)
    return run


def test_resumed_run_reuses_wandb_id_and_records_each_exit_status(resumed_run):
    assert resumed_run.wandb_ids == [resumed_run.record["id"]] * 3 and resumed_run.exit_codes == [255, 1, 0]
    assert [*resumed_run.statuses, resumed_run.record["status"]] == ["stopped", "failed", "finished"]
    assert [start["iteration"] for start in resumed_run.record["starts"]] == [0, 3, 4]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_every_logger_records_every_iteration_of_resumed_run(resumed_run):
    events = EventAccumulator(str(resumed_run.directory / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("total/generator")] == list(range(1, 10))
    csv_steps = set(Run("", resumed_run.directory).read_curves()["total/generator"])
    assert csv_steps == resumed_run.wandb_steps == set(range(1, 10))
    assert [event.step for event in events.Images("preview")] == [3, 6, 9]


def test_best_and_periodic_models_are_saved_with_checksums(resumed_run):
    directory, record = resumed_run.directory, resumed_run.record
    stems = ["best", "models/epoch_0001", "models/epoch_0002", "models/epoch_0003", "model"]
    file_names = [f"{stem}.safetensors" for stem in stems]
    assert record["sha256"] == {name: compute_sha256(directory / name) for name in file_names}
    best, epoch_1, epoch_2, epoch_3, final = (
        load_file(directory / name)["generator.stem.weight"] for name in file_names
    )
    assert best.equal(epoch_1) and final.equal(epoch_3) and not epoch_2.equal(epoch_3)
    assert record["best"]["iteration"] == 3
    assert record["starts"][0]["version"] == version("realatm") and "commit" in record["starts"][0]


def test_run_logs_device_and_remaining_time_estimate(tiny_overrides, tmp_path, caplog, monkeypatch):
    timestamps = iter(range(0, 10**6, 3600))
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(timestamps)))
    caplog.set_level(logging.INFO, "realatm")
    train.run_training(compose_config(*tiny_overrides, "schedule.epochs=1", "schedule.iterations=7"), tmp_path)
    assert "Training on the CPU" in caplog.text and "preset=cpu" in caplog.text
    assert caplog.text.count("will take about 4 hours more") == 1


def test_resume_rejects_setting_changed_from_null(tiny_overrides, resumed_run):
    with pytest.raises(InputError, match=r'data\.test=null \(now "photos"\)'):
        train.run_training(
            compose_config(*tiny_overrides, "schedule.epochs=3", "data.test=photos"), resumed_run.directory
        )


def test_output_directory_with_unrelated_model_file_is_rejected(tiny_overrides, tmp_path):
    (tmp_path / "best.safetensors").write_text("unrelated model")
    with pytest.raises(InputError, match="choose a new out="):
        train.run_training(compose_config(*tiny_overrides), tmp_path)


@pytest.fixture
def train_command(tmp_path, monkeypatch):
    """A function that runs ``realatm-train`` in this process, without Hydra's logging configuration."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hydra.core.utils.configure_log", lambda *_: None)
    monkeypatch.setattr("hydra._internal.hydra.configure_log", lambda *_: None)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["realatm-train", *arguments])
        os.environ.pop("REALATM_STAMP", None)
        train.main()

    with patch.dict(os.environ):
        yield run_command


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("data.bach=4", "did you mean data.batch?"),
        ("batch=4", "did you mean data.batch?"),
        ("loss.adverserial=0", "did you mean loss.adversarial?"),
        ("experimnt=synatm", "did you mean experiment?"),
        ("experiment=realtam", "did you mean realatm?"),
        ("+schedule.epoch=3", "did you mean schedule.epochs?"),
        ("+trainer.precison=16", "did you mean trainer.precision?"),
        ("clips.count=3", "another experiment"),
        ("trainer.logger=tensorboard", "logger=tensorboard"),
        ("+trainer.logger._target_=lightning.pytorch.loggers.TensorBoardLogger", "logger=tensorboard"),
        ("+trainer.max_epochs=3", "schedule.epochs"),
        ("best_by=psnr", "val/psnr"),
        ("out=a=b", "inner quotes"),
    ],
)
def test_invalid_override_exits_with_one_line_error(train_command, override, expected_message):
    with pytest.raises(SystemExit) as exit_info:
        train_command(override)
    assert expected_message in exit_info.value.code and "\n" not in exit_info.value.code


def test_default_output_directory_under_slurm_depends_on_job_id_and_arguments(train_command, monkeypatch):
    directories = []
    monkeypatch.setattr(train, "run_training", lambda _, directory, *__: directories.append(directory))
    os.environ["SLURM_JOB_ID"] = "41"
    for seed in (1, 2, 1):
        train_command(f"seed={seed}")
    assert directories[0] == directories[2] != directories[1] and directories[0].name.startswith("41_")


@pytest.mark.parametrize(
    ("environment", "device_count", "node_count", "expected_message"),
    [
        ({"SLURM_NTASKS": "2"}, 1, 1, "--ntasks-per-node=1"),
        ({"SLURM_NTASKS": "1"}, 4, 2, "--ntasks-per-node=4 on 2"),
        ({"SLURM_NTASKS": "2", "SLURM_NNODES": "2"}, 2, 1, "on 2 node"),
        ({"SLURM_NTASKS": "1", "SUBMITIT_EXECUTOR": "slurm"}, 2, 1, "hydra.launcher.tasks_per_node=2"),
        ({"SUBMITIT_EXECUTOR": "local"}, 2, 1, "one rank for each job"),
    ],
)
def test_job_with_mismatched_task_or_node_count_is_rejected(environment, device_count, node_count, expected_message):
    with patch.dict(os.environ, environment), pytest.raises(InputError, match=expected_message):
        get_cluster_options({"devices": device_count, "num_nodes": node_count, "strategy": "auto"})


def test_submitit_sweep_runs_valid_job_and_reports_failed_job(tiny_overrides, tmp_path):
    arguments = ["-m", "hydra/launcher=submitit_local", "schedule.epochs=1", f"out={tmp_path}"]
    result = run_training_process(*arguments, *tiny_overrides, "loss.vae=0.3,-1")
    assert read_run_json(tmp_path / "0")["status"] == "finished", result.stderr
    assert Run("", tmp_path / "0").read_settings()["loss.vae"] == 0.3 and (tmp_path / ".submitit").is_dir()
    assert result.returncode and result.stderr.endswith("loss.vae is -1; it must be a number of at least 0\n")
