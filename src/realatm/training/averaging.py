"""Weight averaging with Lightning's callback, which swaps the average into the module only during validation."""

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch.optim.swa_utils import get_ema_multi_avg_fn

from realatm.errors import InputError


class ExponentialMovingAverage(WeightAveraging):
    """Averages the parameters once per iteration. ``decay``, from 0 to below 1, is the previous average's weight.

    Lightning's ``EMAWeightAveraging`` is not used, because its intervals count the steps of both optimizers.
    """

    def __init__(self, decay: float = 0.999) -> None:
        if not isinstance(decay, int | float) or not 0 <= decay < 1:
            raise InputError(f"callbacks.ema.decay is {decay!r}; it must be at least 0 and less than 1")
        # Buffers are copied: they are constants, or spectral normalization's unit vectors.
        super().__init__(use_buffers=False, multi_avg_fn=get_ema_multi_avg_fn(decay))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._device = trainer.strategy.root_device  # the module is still on the CPU
        super().setup(trainer, pl_module, stage)


def _find_averaging_callback(trainer: Trainer) -> WeightAveraging | None:
    """Return the ``WeightAveraging`` callback of ``trainer`` that holds an average, or ``None``."""
    callbacks = (callback for callback in trainer.callbacks if isinstance(callback, WeightAveraging))  # type: ignore[attr-defined]
    return next((callback for callback in callbacks if callback._average_model is not None), None)


def get_averaged_module[M: LightningModule](module: M) -> M:
    """Return the averaged copy of ``module``, or ``module`` if it has none. Do not call this during validation."""
    callback = module._trainer and _find_averaging_callback(module._trainer)
    return callback._average_model.module if callback else module  # type: ignore[union-attr, return-value]


class AverageFinalizer(Callback):
    """Replaces the module's weights by their average when ``fit`` ends, and releases the averaged copy.

    ``WeightAveraging`` copies the average in ``on_train_end``, which Lightning skips for a resumed, finished run.
    """

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        if callback := _find_averaging_callback(trainer):
            callback.on_train_end(trainer, module)
            callback._average_model = None
