"""Training under faults: a failed rank, an outdated driver, no network, and a closed terminal."""

import json
import logging
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest
import timm
import torch
from fixtures import ROOT, compose_config

from realatm import InputError
from realatm.train import run_training
from realatm.training.callbacks.checkpoints import TrainingInterrupted
from realatm.training.module import RealATM

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs SIGHUP and process groups")
STARTUP_TIMEOUT_SECONDS, SHUTDOWN_TIMEOUT_SECONDS = 300, 30


def read_status(run_directory):
    return json.loads((run_directory / "run.json").read_text())["status"]


def train_until_failure(overrides, failure_time_file):
    """Return the exit code and stderr. Every rank and worker inherits that pipe, so its EOF shows that all exited."""
    command = [sys.executable, ROOT / "tests" / "training" / "instrumented_training.py", *overrides]
    environment = os.environ | {"FAILURE_TIME_FILE": str(failure_time_file)}
    process = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True)
    try:
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while not failure_time_file.exists() and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.1)
        _, stderr = process.communicate(timeout=SHUTDOWN_TIMEOUT_SECONDS)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    return process.returncode, stderr


@posix_only
@pytest.mark.parametrize(
    ("failing_rank", "overrides", "job_directory"),
    [
        (0, ["loss.vae=0.3", "data.workers=1"], "."),
        (1, ["loss.vae=0.3", "logger=offline"], "."),
        (0, ["-m", "loss.vae=0.3,0.1"], "0"),
        (1, ["-m", "loss.vae=0.1,0.3,0.2"], "1"),
    ],
    ids=["rank0", "rank1", "rank0-multirun", "rank1-multirun"],
)
def test_all_ranks_exit_and_report_error_when_one_fails(
    tiny_overrides, tmp_path, monkeypatch, failing_rank, overrides, job_directory
):
    monkeypatch.setenv("FAILING_RANK", str(failing_rank))
    monkeypatch.setenv("FAILURE_POINT", "step")
    overrides = [*tiny_overrides, "trainer=ddp", "schedule.epochs=1", f"out={tmp_path}", *overrides]
    exit_code, stderr = train_until_failure(overrides, tmp_path / "failure_time")
    assert exit_code == 1, stderr
    assert f"realatm-train: rank {failing_rank} failed: RuntimeError: injected failure\n" in stderr
    assert stderr.count("Traceback") == 1 and "in inject_failure" in stderr
    assert read_status(tmp_path / job_directory) == "failed"


@posix_only
def test_all_ranks_exit_when_rank_0_fails_before_the_process_group_exists(tiny_overrides, tmp_path, monkeypatch):
    monkeypatch.setenv("FAILING_RANK", "0")
    monkeypatch.setenv("FAILURE_POINT", "init")
    overrides = [*tiny_overrides, "trainer=ddp", "loss.vae=0.3", f"out={tmp_path}"]
    exit_code, stderr = train_until_failure(overrides, tmp_path / "failure_time")
    assert exit_code != 0 and "RuntimeError: injected failure" in stderr


@pytest.mark.parametrize("accelerator", ["auto", "gpu"])
def test_outdated_driver_is_reported_in_one_line(tiny_overrides, tmp_path, monkeypatch, accelerator):
    def fail_cuda_init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).\nPlease update it.")

    monkeypatch.setattr(torch.version, "cuda", "13.2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # NVML lists the GPU
    monkeypatch.setattr(torch.cuda, "init", fail_cuda_init)
    monkeypatch.setattr("realatm.devices.get_driver_version", lambda: "550.54.15")
    with pytest.raises(InputError, match=r"^NVIDIA driver 550\.54\.15 .*580.*update the driver.*accelerator=cpu$"):
        run_training(compose_config(*tiny_overrides, f"trainer.accelerator={accelerator}"), tmp_path)
    assert not list(tmp_path.iterdir())


def test_training_without_the_model_hub_uses_the_shipped_vgg(tiny_overrides, tmp_path, monkeypatch):
    def fail_download(*_, **__):
        raise ConnectionError

    monkeypatch.setenv("REALATM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(timm, "create_model", fail_download)
    run_training(compose_config(*tiny_overrides, "perceptual.weights=null", "schedule.epochs=1"), tmp_path / "run")
    assert json.loads((tmp_path / "run" / "scores.json").read_text())["test/vgg"] > 0


def test_logged_sync_command_finds_offline_wandb_run(tiny_overrides, tmp_path, caplog):
    caplog.set_level(logging.INFO, "realatm")
    run_training(compose_config(*tiny_overrides, "logger=offline", "schedule.epochs=1"), tmp_path / "my run")
    (message,) = (message for message in caplog.messages if "wandb sync" in message)
    command = [sys.executable, "-m", *shlex.split(message[message.index("wandb sync") :]), "--dry-run"]
    environment = os.environ | {"WANDB_SILENT": "false"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
    assert "Would sync 1 run" in result.stderr


@posix_only
@pytest.mark.parametrize("is_ignored", [False, True], ids=["default", "nohup"])
def test_sighup_stops_and_saves_checkpoint_unless_ignored(tiny_overrides, tmp_path, monkeypatch, is_ignored):
    training_step = RealATM.training_step

    def send_sighup(module, batch):
        if module.iteration == 1:
            assert signal.getsignal(signal.SIGHUP) != signal.SIG_DFL  # which would kill pytest
            signal.raise_signal(signal.SIGHUP)
        training_step(module, batch)

    monkeypatch.setattr(RealATM, "training_step", send_sighup)
    handler = signal.SIG_IGN if is_ignored else signal.SIG_DFL
    previous_handler = signal.signal(signal.SIGHUP, handler)
    try:
        if is_ignored:
            run_training(compose_config(*tiny_overrides, "schedule.epochs=1"), tmp_path)
        else:
            with pytest.raises(TrainingInterrupted) as interruption:
                run_training(compose_config(*tiny_overrides, "schedule.epochs=1"), tmp_path)
            assert (interruption.value.signal_number, interruption.value.saved_iteration) == (signal.SIGHUP, 2)
        assert signal.getsignal(signal.SIGHUP) == handler
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert read_status(tmp_path) == ("finished" if is_ignored else "stopped")
    assert (tmp_path / "last.ckpt").exists()
