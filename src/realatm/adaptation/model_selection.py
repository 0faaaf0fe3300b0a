"""Selects the best model of a fine-tuning run, and stops the run at its time limit."""

import copy
import math
import time
from dataclasses import dataclass, field
from typing import Any, cast

from lightning import Callback, LightningModule, Trainer
from tqdm import tqdm

from realatm.training.module import RealATM
from realatm.training.schedule import CosineSchedule

Scores = dict[str, float]
MIN_SSIM_GAIN = 0.002  # over the initial model
MIN_PSNR_GAIN_DB = {False: -0.3, True: 0.3}
"""The smallest PSNR change on simulated pairs that a fine-tuned model needs, by whether the model is temporal.

A temporal model must improve on them, because distillation targets come from the same fusion and cannot show a gain.
"""
WARMUP_ITERATIONS = 20


def get_rejection_reason(scores: Scores, baseline: Scores, temporal: bool = False) -> str | None:
    """Return why a model with ``scores`` must not replace the initial model, which scored ``baseline``, or ``None``.

    Both map the logged metric names to values. ``temporal`` is whether the generator takes fused frames.
    The comparisons are negated so that a NaN score is rejected.
    """
    if not scores["val/psnr"] >= baseline["val/psnr"] + MIN_PSNR_GAIN_DB[temporal]:
        return "its PSNR on simulated pairs was too low"
    if math.isfinite(scores["real/psnr"]):  # distillation targets already constrain color and sharpness
        return None if scores["real/psnr"] >= baseline["real/psnr"] else "its PSNR against the fused clips decreased"
    if not scores["real/colour_drift"] <= max(baseline["real/colour_drift"], 1.0):
        return "it shifted the colors"
    if not scores["real/added_noise"] <= max(baseline["real/added_noise"], 0.0) + 0.1:
        return "it added noise"
    if not scores["real/edge_gain"] >= min(baseline["real/edge_gain"], 1.0) - 0.05:
        return "it blurred the edges"
    return None


@dataclass(frozen=True)
class TimedCosineSchedule(CosineSchedule):
    """A cosine schedule over ``duration_seconds`` of wall-clock time from its construction, instead of iterations."""

    duration_seconds: float = 0.0
    start_time: float = field(default_factory=time.monotonic)

    @property
    def elapsed_fraction(self) -> float:
        """The fraction of ``duration_seconds`` that has elapsed, from 0 to 1."""
        return min((time.monotonic() - self.start_time) / self.duration_seconds, 1.0)

    def __call__(self, iteration: float) -> float:
        """Return the learning rate at the current time. ``iteration`` determines only the warmup."""
        warmup_factor = min((iteration + 1) / WARMUP_ITERATIONS, 1)
        return super().__call__(self.elapsed_fraction * self.total_iterations) * warmup_factor


class BestModelSelector(Callback):
    """Retains the weights with the highest validation SSIM, a metric that added noise can only lower.

    The first validation scores the initial model and is the baseline.

    Args:
        schedule: The schedule whose time limit stops the run.
        has_targets: Whether SSIM is measured on held-out real frames against their distillation targets, instead of
            on simulated pairs.
        temporal: Whether the generator takes fused frames.
    """

    def __init__(self, schedule: TimedCosineSchedule, has_targets: bool, temporal: bool) -> None:
        self.schedule, self.temporal = schedule, temporal
        self.metric = "real/ssim" if has_targets else "val/ssim"
        self.baseline_scores, self.best_scores = Scores(), Scores()
        self.best_weights: dict[str, Any] = {}
        self.rejection_reason: str | None = None
        self.progress_bar = tqdm(
            desc="adapting", total=100, bar_format="{l_bar}{bar}| {elapsed}<{remaining}", mininterval=2
        )

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.progress_bar.update(int(100 * self.schedule.elapsed_fraction) - self.progress_bar.n)
        trainer.should_stop = self.schedule.elapsed_fraction >= 1  # Lightning validates once more before it stops

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        scores = {name: float(value) for name, value in trainer.callback_metrics.items()}
        if self.baseline_scores:
            threshold = max(self.best_scores[self.metric], self.baseline_scores[self.metric] + MIN_SSIM_GAIN)
            if not scores[self.metric] > threshold:
                return
            if reason := get_rejection_reason(scores, self.baseline_scores, self.temporal):
                self.rejection_reason = reason
                return
        self.baseline_scores, self.best_scores = self.baseline_scores or scores, scores
        self.best_weights = copy.deepcopy(cast(RealATM, module).networks.state_dict())

    def on_train_end(self, *_: Any) -> None:
        self.progress_bar.close()

    def describe_outcome(self) -> str:
        """Return a summary for the user: the scores before and after, or why the initial model was retained."""
        if self.best_scores is self.baseline_scores:
            reason = self.rejection_reason
            explanation = f" A model with a higher SSIM was rejected because {reason}." if reason else ""
            return f"No gain was found, so the output is the initial model unchanged.{explanation}"

        def format_change(key: str, digit_count: int) -> str:
            """Return ``BASELINE to BEST`` for the metric ``key``, with ``digit_count`` decimal places."""
            return f"{self.baseline_scores[key]:.{digit_count}f} to {self.best_scores[key]:.{digit_count}f}"

        if self.metric == "real/ssim":
            ssim, psnr = format_change("real/ssim", 3), format_change("real/psnr", 2)
            real_summary = f"SSIM {ssim} and PSNR {psnr} dB, against their clip's fusion"
        else:
            edge_gain, added_noise = format_change("real/edge_gain", 2), format_change("real/added_noise", 2)
            real_summary = f"edge gain {edge_gain}, added noise {added_noise} gray levels"
        simulated_summary = f"SSIM {format_change('val/ssim', 3)}, PSNR {format_change('val/psnr', 2)} dB"
        return (
            f"On held-out frames of your input: {real_summary}.\n"
            f"On held-out photographs through a camera simulated to match yours: {simulated_summary}."
        )
