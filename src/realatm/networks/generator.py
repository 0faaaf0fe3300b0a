"""The generator of Section 2.2, shared by teacher and student (Figures 3 and 4)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from realatm.errors import InputError
from realatm.imaging import apply_box_filter, average_pool, resize_image
from realatm.networks.conditioning import COUNT_AND_TILT_CHANNELS, FUSED_CHANNELS
from realatm.networks.ddf import Bottleneck
from realatm.networks.interface import PARAMETER_MAP_COUNT, BaseGenerator, Pass
from realatm.networks.layers import (
    build_conv,
    build_conv_relu_stack,
    compute_block_detail,
    sample_latent,
    scale_init_weights,
)

MAX_PARAMETER_COUNT = 200_000_000  # limits the allocation that a model file's header can request
SKIP_CONNECTION_GAIN = 0.25  # scales the detail that enters the DDF network without passing through c
DETAIL_GAIN = 8.0  # scales high-pass detail to the range that the weight initialization assumes
MAX_EXACT_GLOBAL_POOLING_AREA = 640 * 640  # pixels; a larger frame's spatial feature means are estimated from patches
MOSAIC_PATCH_SIZE = 64  # height and width in pixels of each patch from which those means are estimated
MOSAIC_PATCHES_PER_AXIS = 4


@dataclass(frozen=True)
class GeneratorConfig:
    """The layer sizes, which the paper does not specify. A model file stores these fields.

    Args:
        encoder: Channel count of the VAE's encoder.
        decoder: Channel count of the VAE's decoder.
        latent: Channel count of the latent ``c``.
        trunk: Channel count between DDF blocks. A block's bottleneck has ``trunk // 4`` channels.
        tail: Channel count between the last two convolutions.
        blocks: Number of DDF blocks.
        stride: 1 or 2. With 2, the DDF network runs on the input's 2×2 pixel unshuffle, at a quarter of the cost.
        temporal: Whether the input has the nine channels of the ``conditioning`` module.
    """

    encoder: int = 32
    decoder: int = 32
    latent: int = 4
    trunk: int = 64
    tail: int = 64
    blocks: int = 8
    stride: int = 1
    temporal: bool = False
    kind: ClassVar[str] = "paper"

    def __post_init__(self) -> None:
        limits = {"trunk": (4, 1024), "blocks": (1, 64), "stride": (1, 2), "temporal": (0, 1)}
        for name, value in vars(self).items():
            minimum, maximum = limits.get(name, (1, 1024))
            if not isinstance(value, int) or not minimum <= value <= maximum:
                raise InputError(f"generator.{name} is {value!r}; it must be an integer from {minimum} to {maximum}")
        parameter_count = self.blocks * self.trunk**2 + 36 * (self.encoder + self.decoder + self.latent) ** 2
        if parameter_count > MAX_PARAMETER_COUNT:
            raise InputError(
                f"the generator's estimated parameter count, {parameter_count:,}, exceeds the limit of "
                f"{MAX_PARAMETER_COUNT:,}; reduce generator.encoder, generator.decoder or generator.latent"
            )

    @property
    def reach(self) -> int:
        """Radius of the receptive field, in pixels, rounded up to an even number."""
        return 2 * ((14 + self.stride * (self.blocks + 3) + 1) // 2)

    def build_generator(self) -> Generator:
        return Generator(self)


def _build_patch_mosaic(y: Tensor) -> Tensor:
    """Return a mosaic of evenly spaced patches of ``y`` ``(B, C, H, W)``, as a smaller substitute for ``y``.

    The spatial means of the mosaic's features approximate those of the full frame, which the DDF layers need.
    The mosaic's height and width are at most ``MOSAIC_PATCHES_PER_AXIS * MOSAIC_PATCH_SIZE`` pixels.
    """
    tops, lefts = (
        [
            max(size - MOSAIC_PATCH_SIZE, 0) * (2 * index + 1) // (2 * MOSAIC_PATCHES_PER_AXIS)
            for index in range(MOSAIC_PATCHES_PER_AXIS)
        ]
        for size in y.shape[2:]
    )
    rows = [
        torch.cat([y[..., top : top + MOSAIC_PATCH_SIZE, left : left + MOSAIC_PATCH_SIZE] for left in lefts], 3)
        for top in tops
    ]
    return torch.cat(rows, 2).contiguous(memory_format=torch.channels_last)


class FrequencyBands(NamedTuple):
    """The input, split into high-pass and low-pass bands at half resolution.

    Blur affects the high-pass band, which is a small fraction of a frame's variance. With unfiltered pixels as input,
    training takes many times longer, and the encoder produces a ``c`` that the DDF network learns to ignore.

    Args:
        y: The unmodified input: RGB ``(B, 3, H, W)`` in about [0, 1], or ``(B, 9, H, W)`` for a temporal generator.
        features: ``(B, 15, H/2, W/2)``: 12 channels of pixel-unshuffled high-pass detail and 3 of low-pass color.
        output_gain: Converts a predicted residual to pixel values, ``(B, 1, H/2, W/2)``.
    """

    y: Tensor
    features: Tensor
    output_gain: Tensor

    @classmethod
    def from_input(cls, y: Tensor) -> FrequencyBands:
        """Return the bands of the first three channels of ``y`` ``(B, C, H, W)``, which are RGB in about [0, 1]."""
        lowpass = apply_box_filter(average_pool(y[:, FUSED_CHANNELS], 2), 2)
        detail = compute_block_detail(y[:, FUSED_CHANNELS], lowpass) * DETAIL_GAIN
        # The output gain falls to 0 where there is no detail, so uniform regions and smooth gradients are unchanged.
        energy = apply_box_filter(detail.square().mean(1, keepdim=True), 2)
        features = torch.cat([detail, (lowpass - 0.5) * 3], 1).contiguous(memory_format=torch.channels_last)
        return cls(y, features, energy / (energy + 2e-5) / DETAIL_GAIN)


class Generator(BaseGenerator):
    """A VAE whose latent ``c`` conditions a DDF network. The input's height and width must be even.

    A temporal generator also has ``guide``, a 1×1 convolution that embeds the frame-count and tilt channels.
    """

    supports_reduced_precision = True

    def __init__(self, config: GeneratorConfig) -> None:
        super().__init__(config, multiple=2, reach=config.reach)
        self.stride = config.stride
        pixel_channel_count, relu = 3 * config.stride**2, nn.ReLU(inplace=True)
        # After pixel unshuffle, the first layer combines convolution and downsampling. The fifth layer has two heads.
        self.encoder = nn.Sequential(build_conv(15, config.encoder), relu, *build_conv_relu_stack(config.encoder, 3))
        self.mean = build_conv(config.encoder, config.latent)
        self.log_var = scale_init_weights(build_conv(config.encoder, config.latent), 0.1)
        self.decoder = nn.Sequential(
            *(build_conv(config.latent, 4 * config.decoder), relu, nn.PixelShuffle(2)),
            *(*build_conv_relu_stack(config.decoder, 3), scale_init_weights(build_conv(config.decoder, 3), 0.1)),
        )
        nn.init.constant_(self.decoder[0].get_parameter("bias"), 0.5)  # otherwise half of its ReLUs start inactive
        self.param = nn.Sequential(
            build_conv(config.latent, config.encoder),
            nn.LeakyReLU(0.2),
            build_conv(config.encoder, PARAMETER_MAP_COUNT),
        )
        self.stem = build_conv(pixel_channel_count + config.latent, config.trunk)
        conditioning_channel_count = COUNT_AND_TILT_CHANNELS.stop - COUNT_AND_TILT_CHANNELS.start
        self.guide = None
        if config.temporal:
            self.guide = scale_init_weights(build_conv(conditioning_channel_count, config.trunk, 1), 0.1)
        self.blocks = nn.ModuleList(Bottleneck(config.trunk) for _ in range(config.blocks))
        self.tail = nn.Sequential(
            build_conv(config.trunk, config.tail),
            relu,
            scale_init_weights(build_conv(config.tail, pixel_channel_count), 0.05),
        )
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _run_ddf_network(
        self,
        bands: FrequencyBands,
        c: Tensor,
        global_averages: list[Tensor] | None = None,
        skip_gain: Tensor | float = SKIP_CONNECTION_GAIN,
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the restoration ``x_hat`` ``(B, 3, H, W)`` of ``bands.y``, and each DDF block's global average.

        Images are in about [0, 1]. A global average is the spatial mean of a DDF layer's input features.

        Args:
            c: The latent, ``(B, config.latent, H/2, W/2)``.
            global_averages: One ``(B, config.trunk // 4)`` tensor per block, or None to compute them from this input.
            skip_gain: Scales the detail that bypasses ``c``: a scalar, or ``(B, 1, 1, 1)``.
        """
        stride, y, detail, output_gain = self.stride, bands.y, bands.features[:, :12], bands.output_gain
        if stride == 1:
            detail = F.pixel_shuffle(detail, 2)
            c, output_gain = resize_image(c, y.shape, "nearest"), resize_image(output_gain, y.shape, "nearest")
        features = self.stem(torch.cat([detail * skip_gain, c.to(detail.dtype) * 2], 1))
        if self.guide is not None:
            conditioning = y[:, COUNT_AND_TILT_CHANNELS, ::stride, ::stride]
            features = features + self.guide(conditioning.contiguous(memory_format=torch.channels_last))
        used_averages = []
        for index, block in enumerate(self.blocks):
            features, global_average = block(features, global_averages[index] if global_averages else None)
            used_averages.append(global_average)
        residual = F.pixel_shuffle(self.tail(features).float() * output_gain, stride)
        return y[:, FUSED_CHANNELS] + residual, used_averages

    def _run_inference(
        self, y: Tensor, global_averages: list[Tensor] | None = None, latent_shift: int = 0
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the restoration ``(B, 3, H, W)`` of ``y`` ``(B, C, H, W)``, and each DDF block's global average.

        ``c`` is the posterior mean (Figure 4). Images are in about [0, 1]. A global average is the spatial mean of a
        DDF layer's input features.

        Args:
            global_averages: One ``(B, config.trunk // 4)`` tensor per block, or None to compute them from ``y``.
            latent_shift: The number of samples by which ``c`` is rolled along the batch axis.
        """
        bands = FrequencyBands.from_input(y)
        c = self.mean(self.encoder(bands.features))
        return self._run_ddf_network(bands, c.roll(latent_shift, 0) if latent_shift else c, global_averages)

    def forward(self, y: Tensor) -> Tensor:
        """Return the restoration ``(B, 3, H, W)`` of the degraded frames ``y`` ``(B, C, H, W)``, in about [0, 1]."""
        return self._run_inference(y)[0]

    def restore_with_shuffled_latent(self, y: Tensor) -> Tensor:
        return self._run_inference(y, latent_shift=1)[0]

    def get_max_untiled_area(self, tile_size: int) -> float:
        # The limit is two tiles, because tiling needs an extra pass for the global averages.
        return min(2 * tile_size * tile_size, MAX_EXACT_GLOBAL_POOLING_AREA)

    def build_tile_function(self, y: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function that maps a tile ``(B, C, h, w)`` of ``y`` ``(B, C, H, W)`` to RGB ``(B, 3, h, w)``.

        Images are in about [0, 1]. The DDF layers use the spatial means of their input features over all of ``y``, so
        the result is independent of the tile size.
        """
        _, global_averages = self._run_inference(
            y if y.shape[2] * y.shape[3] <= MAX_EXACT_GLOBAL_POOLING_AREA else _build_patch_mosaic(y)
        )
        return lambda tile: self._run_inference(tile, global_averages)[0]

    def training_pass(self, y: Tensor, dropout: float = 0.0) -> Pass:
        """Return all training outputs for ``y`` ``(B, C, H, W)`` in about [0, 1], with a sampled latent ``c``.

        Each sample's skip connection is disabled with probability ``dropout``, so the DDF network cannot ignore ``c``.
        """
        bands = FrequencyBands.from_input(y)
        features = self.encoder(bands.features)
        c, mean, log_var = sample_latent(self.mean(features), self.log_var(features))
        skip_mask = torch.rand_like(c[:, :1, :1, :1]) >= dropout if dropout else 1
        x_hat, _ = self._run_ddf_network(bands, c, skip_gain=skip_mask * SKIP_CONNECTION_GAIN)
        return Pass(x_hat, self.decoder(c).float() + 0.5, c, mean, log_var)
