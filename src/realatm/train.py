"""The ``realatm-train`` entry point: parses the command line with Hydra, and runs or resumes each training job."""

import argparse
import logging
import os
import re
import shlex
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from lightning import Trainer
from lightning.pytorch.utilities import rank_zero_only
from omegaconf import DictConfig, OmegaConf

from realatm.errors import InputError
from realatm.provenance import get_software_versions
from realatm.runtime import derive_seed, keep_freed_memory
from realatm.signals import tolerate_closed_terminal
from realatm.training.builder import build_run, build_trainer
from realatm.training.callbacks.checkpoints import Checkpoints, TrainingInterrupted
from realatm.training.callbacks.progress import ProgressReporter, describe_device
from realatm.training.callbacks.real_scores import RealFootageScorer
from realatm.training.callbacks.reports import ValidationReporter
from realatm.training.cluster import is_submitit_job
from realatm.training.config_errors import format_hydra_error, validate_setting_names
from realatm.training.config_files import CONFIG_DIRECTORY
from realatm.training.divergence import DivergenceError
from realatm.training.initialization import WeightInterpolation, suppress_framework_warnings
from realatm.training.loggers import create_loggers, finalize_loggers, flush_loggers, get_sync_command
from realatm.training.migrations import migrate_config
from realatm.training.parts import build_callbacks, normalize_part_overrides
from realatm.training.rank_monitor import RankMonitor
from realatm.training.run_directory import RunDirectory
from realatm.training.sweeps import get_worst_score, is_sequential_sweep, read_best_score, validate_sweeper

log = logging.getLogger(__name__)


def _format_resume_instruction(config: DictConfig) -> str:
    """Return the instruction for resuming the run in ``config.out``, quoted for both Hydra and the shell."""
    needs_quotes = not re.fullmatch(r"[\w./-]+", str(config.out), re.ASCII)
    return "repeat the command with " + shlex.quote(f'out="{config.out}"' if needs_quotes else f"out={config.out}")


def _log_test_summary(trainer: Trainer, output_directory: Path, best_record: dict[str, Any]) -> None:
    """Log the test PSNR and SSIM, the model's path, and the metric and iteration in ``Checkpoints.best_record``."""
    scores = (trainer.callback_metrics[f"test/{name}"] for name in ("input_psnr", "psnr", "input_ssim", "ssim"))
    model_path, best_path = output_directory / "model.safetensors", output_directory / "best.safetensors"
    log.info("Test PSNR %.2f to %.2f dB, SSIM %.3f to %.3f. Model: %s", *scores, model_path)
    if best_record:
        log.info("Best by %s, at iteration %d: %s", best_record["by"], best_record["iteration"], best_path)


def run_training(config: DictConfig, output_directory: Path, has_preset: bool = False) -> Trainer:
    """Train and test the model that ``config`` specifies, and return the trainer.

    The run writes to ``output_directory``, and resumes from the ``last.ckpt`` there if that file exists.
    ``has_preset`` suppresses the warning that suggests a preset when training on a CPU.
    """
    suppress_framework_warnings()
    with RankMonitor() as monitor:
        return _run_job(migrate_config(config), output_directory, has_preset, monitor)


def _run_job(config: DictConfig, output_directory: Path, has_preset: bool, monitor: RankMonitor) -> Trainer:
    """Run :func:`run_training` on a migrated ``config`` inside the context of ``monitor``, and return the trainer."""
    validate_setting_names(config)
    settings: Any = OmegaConf.to_container(config, resolve=True)
    run = RunDirectory(output_directory, settings)
    checkpoints = Checkpoints(output_directory, config.checkpoint_every, config.keep_every, config.best_by)
    progress = ProgressReporter(None if has_preset else "cpu_video" if "clips" in config else "cpu")
    scorer, reporter = RealFootageScorer(**settings["validation"]), ValidationReporter(output_directory, config.name)
    callbacks = [monitor, progress, scorer, reporter, *build_callbacks(config), checkpoints]
    trainer = build_trainer(config, output_directory, callbacks)
    trainer.loggers = create_loggers(output_directory, run.record["id"], run.iteration, settings["logger"])
    module, data_module = build_run(config)
    if config.init_share and config.init is not None:
        interpolation = WeightInterpolation(module.networks.generator, config.init_share)
        trainer.callbacks.insert(callbacks.index(checkpoints), interpolation)  # type: ignore[attr-defined]
    if trainer.is_global_zero:
        run.record_start(describe_device(trainer))
        action = "Resuming" if run.checkpoint_path else "Writing to"
        log.info("%s %s. If it stops, %s.", action, output_directory, _format_resume_instruction(config))
    finalization_lock, is_finalized = threading.Lock(), False

    def finalize_run(status: str = "failed") -> None:
        """Write ``status`` (finished, stopped or failed) to ``run.json``, and close the loggers.

        Only the first call has an effect, because the monitor's thread may also call this function.
        """
        nonlocal is_finalized
        with finalization_lock:
            if trainer.is_global_zero and not is_finalized:
                is_finalized = True
                try:
                    run.record_end(status, checkpoints.best_record)
                    flush_loggers(trainer.loggers)
                finally:
                    finalize_loggers(trainer.loggers, status)

    monitor.on_abort, status = finalize_run, "failed"
    try:
        with checkpoints.handle_signals():
            for logger in trainer.loggers:
                logger.log_hyperparams(settings | {"software": get_software_versions()})
            trainer.fit(module, data_module, ckpt_path=run.checkpoint_path, weights_only=True)
            trainer.test(module, data_module, verbose=False)
        status = "finished"
    except TrainingInterrupted:
        status = "stopped"
        raise
    finally:
        finalize_run(status)
    if trainer.is_global_zero:
        _log_test_summary(trainer, output_directory, checkpoints.best_record)
        if sync_command := get_sync_command(output_directory, settings["logger"]):
            log.info("To upload the logs and previews to W&B: %s", sync_command)
    return trainer


def _run_hydra_job(config: DictConfig, failure_messages: list[str]) -> float:
    """Run one job of a Hydra command line, and return its best ``best_by`` score, which Hydra's sweepers optimize.

    A job of a sequential sweep that diverges appends a line to ``failure_messages`` and returns the worst score,
    so that the remaining jobs run. Other input errors and interruptions end the process with an exit code.
    """
    keep_freed_memory()
    hydra_config = HydraConfig.get()
    output_directory = Path(hydra_config.runtime.output_dir)
    try:
        validate_sweeper(hydra_config, config)
        run_training(config, output_directory, hydra_config.runtime.choices.get("preset") is not None)
    except DivergenceError as error:
        # The other ranks report no error, because the launcher would kill rank 0 on their nonzero exit code.
        if not rank_zero_only.rank:  # type: ignore[attr-defined]
            if hydra_config.mode != RunMode.MULTIRUN:
                sys.exit(f"realatm-train: {error}")
            log.error("This job diverged: %s", error)
            if not is_sequential_sweep(hydra_config):  # only an exception reaches the process that launched this one
                raise
            failure_messages.append(f"job {hydra_config.job.num} diverged, in {output_directory}: {error}")
        return get_worst_score(config.best_by)
    except InputError as error:
        if is_submitit_job():  # the launcher propagates exceptions, but not SystemExit, to the submitting process
            raise
        sys.exit(f"realatm-train: {error}")
    except TrainingInterrupted as interruption:
        if rank_zero_only.rank:  # type: ignore[attr-defined]
            sys.exit()  # on a nonzero exit code, Lightning would kill rank 0 before it has closed its loggers
        iteration = interruption.saved_iteration
        checkpoint_note = "" if iteration is None else f" and saved iteration {iteration}"
        instruction = _format_resume_instruction(config)
        print(f"realatm-train: stopped{checkpoint_note}; to resume, {instruction}", file=sys.stderr)
        sys.exit(128 + interruption.signal_number)
    return read_best_score(output_directory, config.best_by)


def _generate_run_name() -> str:
    """Return the last component of the default output directory: a timestamp, or under SLURM the job ID and a hash.

    The SLURM name is the same for all tasks of a job, and for the same job after it is requeued.
    """
    if job_id := os.environ.get("SLURM_JOB_ID"):
        return f"{job_id}_{derive_seed(sys.argv[1:]):016x}"[:-10]  # the hash separates the runs of one job
    return time.strftime("%Y-%m-%d_%H-%M-%S")


def _normalize_arguments(arguments: list[str]) -> list[str]:
    """Return command-line ``arguments`` with the multirun flag first, and ``GROUP=own`` for a custom network.

    Raises:
        InputError: The arguments sweep over ``trainer.devices``.
    """
    for argument in arguments:
        if argument.startswith("trainer.devices=") and "," in argument and "[" not in argument:
            raise InputError(f"cannot sweep {argument}, as all jobs share the ranks; run one command for each value")
    # Lightning appends overrides for the other ranks, and Hydra cannot parse overrides on both sides of a flag.
    multirun_flags = [argument for argument in arguments if argument in ("-m", "--multirun")]
    arguments = multirun_flags[:1] + [argument for argument in arguments if argument not in multirun_flags]
    return normalize_part_overrides(arguments)


def main() -> None:
    """Run ``realatm-train`` with ``sys.argv``, and report a config error, or each diverged job, in one line."""
    os.environ.setdefault("WANDB_SILENT", "true")
    os.environ.setdefault("REALATM_STAMP", _generate_run_name())  # the other ranks inherit it
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise its errors instead of printing them
    failure_messages: list[str] = []

    @hydra.main(str(CONFIG_DIRECTORY), "train", version_base="1.3")
    def run_jobs(config: DictConfig) -> float:
        return _run_hydra_job(config, failure_messages)

    try:
        sys.argv[1:] = _normalize_arguments(sys.argv[1:])
        # Hydra 1.3 passes a lazy object as one option's help, which argparse rejects since Python 3.14.
        with patch.object(argparse.ArgumentParser, "_check_help"), tolerate_closed_terminal():
            run_jobs()
    except HydraException as error:
        sys.exit(f"realatm-train: {format_hydra_error(error)}")
    except InputError as error:
        sys.exit(f"realatm-train: {error}")
    except KeyboardInterrupt:
        print("realatm-train: interrupted", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    finally:
        for message in failure_messages:
            print(f"realatm-train: {message}", file=sys.stderr)
    if failure_messages:
        sys.exit(1)
