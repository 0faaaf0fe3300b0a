"""The teacher's and the student's discriminators (Section 3.1)."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from realatm.errors import InputError
from realatm.imaging import apply_box_filter
from realatm.networks.layers import build_conv

SHARED_LAYER_NUMBERS = range(6, 10)  # counted from 1, as in the paper


class Discriminator(nn.ModuleList):
    """Maps RGB frames to one logit per 8×8 patch. A nonzero ``emphasis`` is the gain of an input high-pass filter."""

    def __init__(self, layers: Iterable[nn.Module], emphasis: float) -> None:
        super().__init__(layers)
        self.emphasis = emphasis

    def forward(self, x: Tensor) -> Tensor:
        """Return the float32 logits ``(B, 1, H/8, W/8)`` of the RGB frames ``x`` ``(B, 3, H, W)`` in [0, 1]."""
        # Spectral norm caps the gain, so without the high-pass filter, blur and noise are weak relative to the content.
        mean = apply_box_filter(x, 1) if self.emphasis else 0.5
        x = (x - mean) * (self.emphasis or 4)
        *hidden_layers, output_layer = self
        for layer in hidden_layers:
            x = F.leaky_relu_(layer(x), 0.2)
        return output_layer(x).float()


class DiscriminatorPair(nn.Module):
    """Two 11-layer discriminators with spectral normalization.

    Args:
        width: Channel count of the first layer.
        share: Whether both discriminators use the same modules for layers 6 to 9.
        emphasis: Gain of a high-pass filter on the input. 0 disables the filter.
    """

    def __init__(self, width: int = 32, share: bool = True, emphasis: float = 0.0) -> None:
        super().__init__()
        self.register_buffer("emphasis", torch.tensor(float(emphasis)))  # so that a model file stores it
        channel_counts = [3, width, width, 2 * width, 2 * width, *[4 * width] * 6, 1]

        def build_layer(number: int) -> nn.Module:
            """Return the spectrally normalized convolution of layer ``number``, from 1 to 11."""
            kernel_size, stride = (4, 2) if number in (1, 3, 5) else (3, 1)
            conv = build_conv(channel_counts[number - 1], channel_counts[number], kernel_size, stride)
            # With unequal singular values, spectral norm would make the signal vanish over eleven layers.
            nn.init.orthogonal_(conv.weight)
            nn.init.zeros_(conv.get_parameter("bias"))
            return spectral_norm(conv.to(memory_format=torch.channels_last))  # type: ignore[call-overload]

        self.teacher = Discriminator(map(build_layer, range(1, 12)), emphasis)
        student_layers = (
            self.teacher[number - 1] if share and number in SHARED_LAYER_NUMBERS else build_layer(number)
            for number in range(1, 12)
        )
        self.student = Discriminator(student_layers, emphasis)


class CustomDiscriminator(nn.Module):
    """Wraps a user's ``network``, which maps ``(B, 3, H, W)`` images in [0, 1] to logits of shape ``(B, ...)``."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        """Return the float32 logits for a contiguous copy of ``x``, which the network may view or modify."""
        logits = self.network(x.clone(memory_format=torch.contiguous_format))
        if not isinstance(logits, Tensor) or logits.shape[:1] != x.shape[:1]:
            actual = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise InputError(
                f"{type(self.network).__name__} returned {actual}; it must return logits of shape ({len(x)}, ...)"
            )
        return logits.float()


class CustomDiscriminatorPair(nn.Module):
    """Two independent discriminators, each the result of one call of ``create_network``."""

    def __init__(self, create_network: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.teacher, self.student = CustomDiscriminator(create_network()), CustomDiscriminator(create_network())
