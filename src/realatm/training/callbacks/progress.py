"""Console output during training: the device, an estimate of the remaining time, and a progress bar."""

import logging
import time
from typing import Any, cast

import torch
from lightning import Callback, LightningModule, Trainer
from tqdm import tqdm

from realatm.training.module import RealATM

log = logging.getLogger(__name__)
WARMUP_ITERATIONS = 4
"""The first iterations are not timed, because they compile kernels and start the data loaders."""
MAX_TIMED_ITERATIONS, MAX_TIMED_SECONDS = 50, 15.0
"""The remaining time is estimated as soon as either limit is reached."""


def describe_device(trainer: Trainer) -> str:
    """Return a phrase with the device name, the precision and, if there are several, the number of ranks."""
    device = trainer.strategy.root_device
    name = {"cpu": f"the CPU (threads: {torch.get_num_threads()})"}.get(device.type, device.type)
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    return f"{name}, in {trainer.precision}" + f", with {trainer.world_size} ranks" * (trainer.world_size > 1)


def format_duration(seconds: float) -> str:
    """Return ``seconds`` as text, rounded to days, hours or minutes.

    Example:
        >>> format_duration(100), format_duration(3 * 3600), format_duration(1e6)
        ('a minute', '3 hours', '12 days')
    """
    for unit, unit_seconds in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return "a minute"


class ProgressReporter(Callback):
    """Shows one progress bar across all epochs. ``cpu_preset`` is the preset to suggest if the device is a CPU."""

    def __init__(self, cpu_preset: str | None) -> None:
        self.cpu_preset = cpu_preset
        self.progress_bar: tqdm | None = None
        self.iteration_count = 0  # since this process started
        self.timing_start = 0.0
        self.has_estimate = False

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        module = cast(RealATM, module)
        if not trainer.is_global_zero:
            return
        log.info("Training on %s.", describe_device(trainer))
        if self.cpu_preset and module.device.type == "cpu":
            log.warning(
                "The default settings are sized for GPUs. For a run sized for a CPU, add preset=%s.", self.cpu_preset
            )
        self.progress_bar = tqdm(
            desc="training", initial=module.iteration, total=module.schedule.total_iterations, mininterval=2
        )

    def on_train_batch_end(self, *_: Any) -> None:
        if self.progress_bar is None:
            return
        self.progress_bar.update()
        self.iteration_count += 1
        if self.iteration_count == WARMUP_ITERATIONS:
            self.timing_start = time.monotonic()
        timed_iterations = self.iteration_count - WARMUP_ITERATIONS
        elapsed_seconds = time.monotonic() - self.timing_start
        is_limit_reached = timed_iterations >= MAX_TIMED_ITERATIONS or elapsed_seconds >= MAX_TIMED_SECONDS
        if not self.has_estimate and timed_iterations > 0 and is_limit_reached:
            self.has_estimate = True
            seconds_per_iteration = elapsed_seconds / timed_iterations
            remaining_iterations = self.progress_bar.total - self.progress_bar.n
            self.progress_bar.clear()
            log.info(
                "At %.2g s per iteration, training will take about %s more, plus validation.",
                seconds_per_iteration,
                format_duration(seconds_per_iteration * remaining_iterations),
            )

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self.progress_bar is not None:
            scores = trainer.callback_metrics
            self.progress_bar.set_postfix_str(f"PSNR {scores['val/input_psnr']:.2f} to {scores['val/psnr']:.2f} dB")

    def on_train_end(self, *_: Any) -> None:
        if self.progress_bar is not None:
            self.progress_bar.close()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
