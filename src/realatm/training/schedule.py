"""The learning-rate schedule and the length of a run."""

import math
from dataclasses import dataclass

from realatm.errors import InputError


@dataclass(frozen=True)
class CosineSchedule:
    """Cosine annealing of the learning rate, with a linear warmup.

    Args:
        epochs: The number of epochs.
        iterations: Iterations per epoch.
        rate: The initial learning rate.
        final_rate: The learning rate at the end of the last epoch.
        warmup: The number of warmup iterations.
        orthogonal: Whether the generator uses :class:`~realatm.training.optimizer.OrthogonalAdam`. The ``optimizer``
            config group determines it, unless that is ``auto``.
        discriminator_factor: The discriminators' learning rate, as a multiple of the generator's.

    Example:
        >>> round(CosineSchedule(epochs=2, iterations=5, rate=1.0, final_rate=0.0)(5), 6)
        0.5
    """

    epochs: int
    iterations: int
    rate: float
    final_rate: float
    warmup: int = 0
    orthogonal: bool = False
    discriminator_factor: float = 1.0

    def __post_init__(self) -> None:
        if min(self.epochs, self.iterations) < 1:
            raise InputError(
                f"schedule.epochs is {self.epochs} and schedule.iterations is {self.iterations}; "
                "both must be at least 1"
            )

    @property
    def total_iterations(self) -> int:
        return self.epochs * self.iterations

    def __call__(self, iteration: float) -> float:
        """Return the learning rate at the 0-based ``iteration``."""
        cosine_factor = (1 + math.cos(math.pi * iteration / self.total_iterations)) / 2
        warmup_factor = min((iteration + 1) / (self.warmup + 1), 1)
        return (self.final_rate + (self.rate - self.final_rate) * cosine_factor) * warmup_factor
