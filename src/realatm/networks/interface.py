"""The interface through which training, tiling, export and serialization use a generator."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

from torch import Tensor, nn

PARAMETER_MAP_COUNT = 4  # channels of the degradation parameters (Eq. 10)


class Pass(NamedTuple):
    """The outputs of a training pass (Figure 3). A loss term is skipped if an output that it needs is ``None``.

    Args:
        x_hat: The restored frames, RGB ``(B, 3, H, W)`` in about [0, 1].
        y_hat: The input as decoded from ``c``, of the same shape (Eqs. 8 and 9).
        c: The latent ``(B, C, h, w)``, at any resolution, from which ``param`` predicts the degradation (Eq. 10).
        mean: Mean of the posterior that ``c`` was sampled from, of the shape of ``c`` (Eqs. 8 and 9).
        log_var: Log-variance of that posterior, of the shape of ``c``.
    """

    x_hat: Tensor
    y_hat: Tensor | None = None
    c: Tensor | None = None
    mean: Tensor | None = None
    log_var: Tensor | None = None

    def select_samples(self, batch_slice: slice) -> Pass:
        """Return the outputs of the samples in ``batch_slice``."""
        return Pass._make(None if output is None else output[batch_slice] for output in self)


class ArchitectureConfig(Protocol):
    """A frozen dataclass that builds a generator. A model file stores its fields, and its ``kind`` as a type tag."""

    kind: ClassVar[str]
    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def temporal(self) -> bool: ...

    def build_generator(self) -> BaseGenerator: ...


class BaseGenerator(nn.Module):
    """Maps degraded to restored frames, RGB ``(B, 3, H, W)`` in about [0, 1]. A subclass needs only ``forward``.

    Attributes:
        temporal: Whether the input has the nine channels of the ``conditioning`` module instead of RGB.
        multiple: The input's height and width must be multiples of this. Callers pad.
        reach: Radius of the receptive field in pixels, rounded up to a multiple of ``multiple``. Tiles overlap by
            this much. ``None`` disables tiling.
        param: Predicts the degradation parameters, ``(B, 4, H/2, W/2)``, from the latent ``c`` (Eq. 10), or is None.
        supports_reduced_precision: Whether the layers take high-pass detail and predict a residual, for which
            bfloat16's eight significant bits are sufficient.
    """

    param: Callable[[Tensor], Tensor] | None
    supports_reduced_precision: ClassVar[bool] = False

    def __init__(self, architecture: ArchitectureConfig, multiple: int, reach: int | None) -> None:
        super().__init__()
        self.architecture = architecture
        self.temporal = architecture.temporal
        self.multiple = multiple
        self.reach = reach
        self.param = None

    def training_pass(self, y: Tensor, dropout: float = 0.0) -> Pass:
        """Return ``x_hat`` and any other outputs that the losses use, for the degraded frames ``y`` ``(B, C, H, W)``.

        ``y`` is RGB in about [0, 1], or the nine channels of ``conditioning`` if ``temporal`` is set.
        ``dropout`` is the setting ``loss.dropout``: the probability of disabling a sample's skip connection.
        """
        return Pass(self(y))

    def restore_with_shuffled_latent(self, y: Tensor) -> Tensor | None:
        """Return the restoration ``(B, 3, H, W)`` of ``y`` ``(B, C, H, W)``, each sample using another one's latent.

        Images are in about [0, 1]. The loss of quality measures the contribution of the latent ``c``. A generator that
        does not support this ablation returns ``None``.
        """
        return None

    def quantize_for_cpu(self) -> None:
        """Irreversibly quantize layers for faster CPU inference. Called only if ``supports_reduced_precision``."""

    def get_max_untiled_area(self, tile_size: int) -> float:
        """Return the frame area in pixels above which a frame is split into tiles of ``tile_size`` × ``tile_size``."""
        return math.inf if self.reach is None else tile_size * tile_size

    def build_tile_function(self, y: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function that maps a tile ``(B, C, h, w)`` of ``y`` ``(B, C, H, W)`` to RGB ``(B, 3, h, w)``.

        Images are in about [0, 1]. The function may capture statistics of the full frame.
        """
        return self
