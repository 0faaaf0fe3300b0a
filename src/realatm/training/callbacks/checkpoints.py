"""Saves the checkpoint and the latest, best and periodic models, and saves once more on a termination signal."""

import math
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from lightning import Callback, LightningModule, Trainer

from realatm.atomic_write import atomic_write
from realatm.errors import InputError
from realatm.metrics.directions import LOSS_KEY_PREFIXES, parse_score_key
from realatm.signals import get_termination_signals
from realatm.training.divergence import DivergenceError
from realatm.training.loggers import flush_loggers
from realatm.training.module import RealATM

DEFAULT_PERIODIC_MODEL_COUNT = 10  # approximate, per run


class TrainingInterrupted(BaseException):
    """A signal stopped the run. ``saved_iteration`` is that of the checkpoint written in response, or ``None``."""

    def __init__(self, signal_number: int, saved_iteration: int | None = None) -> None:
        super().__init__(signal_number, saved_iteration)
        self.signal_number, self.saved_iteration = signal_number, saved_iteration


class Checkpoints(Callback):
    """Writes ``last.ckpt`` and the model files atomically, and only if all weights are finite.

    The class name is the key of this callback's state in a checkpoint, so it must not change.

    Args:
        checkpoint_interval: Iterations between checkpoints. One is also written after each epoch.
        model_interval: Epochs between the files in ``models/``. With ``None``, a run writes about ten.
        best_metric: The validation score that selects ``best.safetensors``: a logged key, ``min:KEY`` or ``max:KEY``.

    Attributes:
        best_record: The metric (``by``), ``score`` and ``iteration`` of the best model so far.
    """

    def __init__(
        self, run_directory: Path, checkpoint_interval: int, model_interval: int | None, best_metric: str
    ) -> None:
        self.best_key, self.best_sign = parse_score_key(str(best_metric))
        if self.best_key.startswith(("test/", *LOSS_KEY_PREFIXES)):
            raise InputError(f"best_by is {best_metric!r}; it must be a validation score, such as val/psnr")
        intervals = {
            "checkpoint_every": checkpoint_interval,
            "keep_every": 1 if model_interval is None else model_interval,
        }
        for name, value in intervals.items():
            if not isinstance(value, int) or value < 1:
                raise InputError(f"{name} is {value!r}; it must be an integer of at least 1")
        self.run_directory, self.best_metric = run_directory, best_metric
        self.checkpoint_interval, self.model_interval = checkpoint_interval, model_interval
        self.best_record: dict[str, Any] = {}
        self._signal_handlers: dict[int, Any] = {}
        self._is_training = False
        self._pending_signal = 0

    def state_dict(self) -> dict[str, Any]:
        return self.best_record

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best_record = state if state["by"] == self.best_metric else {}

    @contextmanager
    def handle_signals(self) -> Iterator[None]:
        """Convert SIGINT, SIGTERM and SIGHUP to :class:`TrainingInterrupted` within the context.

        During training, the exception is deferred until the current step has finished and been saved.
        """
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous_handlers = {number: signal.getsignal(number) for number in get_termination_signals()}
        self._signal_handlers = dict.fromkeys(previous_handlers, self._handle_signal)
        if callable(previous_handlers[signal.SIGTERM]):  # submitit's handler ignores SIGTERM; it requeues the job
            self._signal_handlers[signal.SIGTERM] = previous_handlers[signal.SIGTERM]
        self._install_handlers(self._signal_handlers)
        try:
            yield
        finally:
            self._install_handlers(previous_handlers)

    @staticmethod
    def _install_handlers(handlers: dict[Any, Any]) -> None:
        """Install ``handlers``, which maps signal numbers to signal handlers."""
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)

    def _handle_signal(self, signal_number: int, _frame: object) -> None:
        """Defer the signal to the end of the step. Outside training or on a second SIGINT, raise it immediately."""
        if not self._is_training or self._pending_signal == signal_number == signal.SIGINT:
            raise TrainingInterrupted(signal_number)
        self._pending_signal = signal_number

    def on_train_start(self, *_: Any) -> None:
        self._is_training = True
        self._install_handlers(self._signal_handlers)  # replaces Lightning's handlers, which stop without saving

    def on_train_end(self, *_: Any) -> None:
        self._is_training = False

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        module = cast(RealATM, module)
        if module.iteration % module.schedule.iterations:  # the last step of an epoch is saved after validation
            should_stop = self._is_stop_requested(trainer)
            if should_stop or module.iteration % self.checkpoint_interval == 0:
                self._validate_finite_weights(module)
                self._save_checkpoint(trainer, module, should_stop)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Write ``best.safetensors`` if the score has improved. Raise ``InputError`` if it has never had a value."""
        module = cast(RealATM, module)
        self._validate_finite_weights(module)
        scores = {key: float(value) for key, value in trainer.callback_metrics.items() if math.isfinite(value)}
        score = scores.get(self.best_key, math.nan)
        if not self.best_record and math.isnan(score):
            raise InputError(f"best_by is {self.best_metric}, which has no value; choose from {', '.join(scores)}")
        if not self.best_record or self.best_sign * score > self.best_sign * self.best_record["score"]:
            self.best_record = {"by": self.best_metric, "score": score, "iteration": module.iteration}
            self._save_model(module, "best.safetensors")

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        module = cast(RealATM, module)
        self._validate_finite_weights(module)
        epoch = module.iteration // module.schedule.iterations
        if epoch % (self.model_interval or max(module.schedule.epochs // DEFAULT_PERIODIC_MODEL_COUNT, 1)) == 0:
            self._save_model(module, f"models/epoch_{epoch:04}.safetensors")
        self._save_checkpoint(trainer, module, self._is_stop_requested(trainer))

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        # The file is stale after weight interpolation, or if the process was killed just after the final checkpoint.
        self._save_model(cast(RealATM, module), "model.safetensors")

    def _is_stop_requested(self, trainer: Trainer) -> bool:
        """Return whether any rank has received a signal, so that all ranks stop at the same step."""
        return trainer.strategy.reduce_boolean_decision(bool(self._pending_signal), all=False)

    @staticmethod
    def _validate_finite_weights(module: RealATM) -> None:
        for name, parameter in module.networks.named_parameters():
            if not parameter.isfinite().all():
                remedy = "start a run from the last checkpoint, which is intact, with a lower schedule.rate"
                raise DivergenceError(f"parameter {name} is not finite at iteration {module.iteration}; {remedy}")

    def _save_model(self, module: RealATM, relative_path: str) -> None:
        """On rank 0, write the model file to ``relative_path`` within the run directory."""
        if module.global_rank == 0:
            module.save_model(self.run_directory / relative_path)

    def _save_checkpoint(self, trainer: Trainer, module: RealATM, should_stop: bool) -> None:
        """Write ``last.ckpt`` and ``model.safetensors``, then raise :class:`TrainingInterrupted` if ``should_stop``."""
        if trainer.is_global_zero:
            flush_loggers(trainer.loggers)  # a resumed run does not log the earlier iterations again
            with atomic_write(self.run_directory / "last.ckpt") as temporary_path:
                trainer.save_checkpoint(temporary_path, weights_only=False)
            self._save_model(module, "model.safetensors")
        else:
            trainer.save_checkpoint(self.run_directory / "last.ckpt", weights_only=False)  # only joins the barrier
        if should_stop:
            raise TrainingInterrupted(self._pending_signal or signal.SIGINT, module.iteration)
