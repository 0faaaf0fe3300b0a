"""The video model's generator, an extension of the paper: a U-Net that deblurs a fused frame and removes ghosting.

For the same CPU time, its receptive field is several times that of the paper's generator, which strong blur requires.
Its training pass has the same outputs, so the paper's losses apply unchanged.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise, product
from typing import ClassVar, NamedTuple, cast

import torch
from torch import Tensor, nn

from realatm.errors import InputError
from realatm.imaging import apply_box_filter, average_pool, pixel_shuffle, pixel_unshuffle, resize_image
from realatm.networks.conditioning import COUNT_AND_TILT_CHANNELS, FRAME_CHANNELS, FUSED_CHANNELS, STD_CHANNELS
from realatm.networks.interface import PARAMETER_MAP_COUNT, BaseGenerator, Pass
from realatm.networks.layers import build_conv, compute_block_detail, sample_latent, scale_init_weights
from realatm.networks.quantization import QuantizedBlock, cpu_has_int8

MIN_RMS_CONTRAST = 0.004  # RMS detail amplitude of an image in [0, 1]; weaker detail is mostly noise


@dataclass(frozen=True)
class UNetConfig:
    """The layer sizes of the U-Net. A model file stores these fields.

    Args:
        widths: Channel counts at 1/2, 1/4 and 1/8 of the input resolution.
        blocks: Number of residual blocks at each of those levels, in the encoder and again in the decoder.
        latent: Channel count of the latent ``c``.
        temporal: Must be true, since the input has the nine channels of the ``conditioning`` module.
    """

    widths: tuple[int, ...] = (32, 64, 96)
    blocks: tuple[int, ...] = (1, 2, 2)
    latent: int = 8
    temporal: bool = True
    kind: ClassVar[str] = "pyramid"

    def __post_init__(self) -> None:
        if not self.temporal:
            raise InputError(
                f"generator.temporal is {self.temporal!r}, but generator=pyramid requires fused frames; set it to true"
            )
        for name, length, maximum in (("widths", 3, 384), ("blocks", 3, 8), ("latent", 1, 384)):
            values = (self.latent,) if name == "latent" else getattr(self, name)
            if len(values) != length or not all(isinstance(value, int) and 1 <= value <= maximum for value in values):
                expected = "an integer" if length == 1 else f"{length} integers"
                raise InputError(f"generator.{name} is {list(values)}; it must be {expected} from 1 to {maximum}")

    @property
    def reach(self) -> int:
        """Radius of the receptive field, in pixels, as a multiple of the coarsest level's stride of 8."""
        return 56 + 8 * sum(block_count << level for level, block_count in enumerate(self.blocks))

    def build_generator(self) -> UNetGenerator:
        return UNetGenerator(self)


class ResidualBlock(nn.Module):
    """Two 3×3 convolutions with a ReLU between them, and an identity shortcut."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.first = build_conv(channel_count, channel_count)
        self.second = scale_init_weights(build_conv(channel_count, channel_count), 0.2)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x).relu_()).add_(x)


def _compute_lowpass(x: Tensor, radius: int) -> Tensor:
    """Return ``x`` ``(B, C, H, W)`` averaged over a square window of ``2 * radius + 1`` cells of 4×4 pixels.

    The result has the shape of ``x``.
    """
    return resize_image(apply_box_filter(average_pool(x, 4), radius), x.shape)


class NormalizedInput(NamedTuple):
    """The input at half resolution, divided by its local contrast, which makes the network invariant to haze.

    Args:
        features: The network's input, ``(B, 32, H/2, W/2)``.
        lowpass: The low-pass RGB image that was subtracted, ``(B, 3, H/2, W/2)``.
        output_gain: Converts a predicted residual to pixel values, ``(B, 1, H/2, W/2)``. It is 0 in uniform regions.
    """

    features: Tensor
    lowpass: Tensor
    output_gain: Tensor

    @classmethod
    def from_input(cls, y: Tensor) -> NormalizedInput:
        """Return the contrast-normalized features of ``y``, the ``(B, 9, H, W)`` channels of ``conditioning``."""
        half_resolution = average_pool(y[:, FUSED_CHANNELS], 2)
        lowpass, local_mean = _compute_lowpass(half_resolution, 1), apply_box_filter(half_resolution, 1)
        detail = torch.cat([compute_block_detail(y[:, FUSED_CHANNELS], local_mean).mul_(2), local_mean - lowpass], 1)
        energy = _compute_lowpass(detail.square().mean(1, keepdim=True), 2)
        contrast = (energy + MIN_RMS_CONTRAST**2).sqrt()
        count_and_tilt, std = average_pool(y[:, COUNT_AND_TILT_CHANNELS], 2), average_pool(y[:, STD_CHANNELS], 2)
        frame_difference = pixel_unshuffle(y[:, FRAME_CHANNELS] - y[:, FUSED_CHANNELS])
        normalized_detail = torch.cat([detail, frame_difference * 0.5, std], 1).mul_(1 / contrast).clamp_(-8, 8)
        features = torch.cat([normalized_detail, count_and_tilt, contrast.log() + 3, lowpass[:, 1:2] * 3 - 1.5], 1)
        dtype = torch.get_autocast_dtype("cpu") if y.is_cpu and torch.is_autocast_enabled("cpu") else y.dtype
        return cls(features.to(dtype).contiguous(memory_format=torch.channels_last), lowpass, energy / contrast)


class UNetGenerator(BaseGenerator):
    """Maps the nine channels of the ``conditioning`` module to RGB. Height and width must be multiples of 8."""

    supports_reduced_precision = True

    def __init__(self, config: UNetConfig) -> None:
        super().__init__(config, multiple=8, reach=config.reach)
        finest_width, _, coarsest_width = config.widths

        def build_stages() -> nn.ModuleList:
            """Return one sequence of residual blocks per level, finest first."""
            sizes = zip(config.widths, config.blocks, strict=True)
            return nn.ModuleList(nn.Sequential(*(ResidualBlock(width) for _ in range(count))) for width, count in sizes)

        downsamplers = (build_conv(fine, coarse, 2, 2) for fine, coarse in pairwise(config.widths))
        self.down = nn.ModuleList([build_conv(32, finest_width), *downsamplers])
        self.encoder = build_stages()
        self.mean = build_conv(coarsest_width, config.latent, 1)
        self.log_var = scale_init_weights(build_conv(coarsest_width, config.latent, 1), 0.1)
        self.condition = scale_init_weights(build_conv(config.latent, coarsest_width, 1), 0.3)
        self.decoder = build_stages()
        upsamplers = (
            nn.Sequential(build_conv(coarse, 4 * fine, 1), nn.PixelShuffle(2))
            for fine, coarse in pairwise(config.widths)
        )
        self.up = nn.ModuleList([scale_init_weights(build_conv(finest_width, 16), 0.01), *upsamplers])
        self.reconstruct = nn.Sequential(scale_init_weights(build_conv(config.latent, 48), 0.1), nn.PixelShuffle(4))
        self.param = nn.Sequential(
            build_conv(config.latent, finest_width),
            nn.LeakyReLU(0.2),
            build_conv(finest_width, PARAMETER_MAP_COUNT, 1),
            nn.Upsample(scale_factor=4),
        )
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _run_encoder(self, normalized_input: NormalizedInput) -> list[Tensor]:
        """Return one feature map ``(B, config.widths[level], h, w)`` per level, at 1/2, 1/4 and 1/8 resolution."""
        feature_maps = [normalized_input.features]
        for downsample, stage in zip(self.down, self.encoder, strict=True):
            feature_maps.append(stage(downsample(feature_maps[-1])))
        return feature_maps[1:]

    def _run_decoder(
        self, y: Tensor, normalized_input: NormalizedInput, feature_maps: list[Tensor], c: Tensor
    ) -> Tensor:
        """Return the restoration ``x_hat`` ``(B, 3, H, W)`` of the conditioned frames ``y`` ``(B, 9, H, W)``.

        ``c`` is the latent ``(B, config.latent, H/8, W/8)``. ``feature_maps``, from ``_run_encoder``, are the skip
        connections. Images are in about [0, 1].
        """
        x = self.condition(c)
        for level in (2, 1, 0):
            x = self.up[level](self.decoder[level](x + feature_maps[level]))
        # For each pixel of a 2×2 block, x holds an RGB residual and the blend weight of the unfused frame.
        residual, blend_weight = x.float().split([12, 4], 1)
        sharpened_image = y[:, FUSED_CHANNELS] + pixel_shuffle(residual * normalized_input.output_gain)
        return torch.addcmul(sharpened_image, pixel_shuffle(blend_weight), y[:, FRAME_CHANNELS] - y[:, FUSED_CHANNELS])

    def forward(self, y: Tensor) -> Tensor:
        """Return the restoration ``(B, 3, H, W)`` of ``y`` ``(B, 9, H, W)``, decoded from the posterior mean.

        ``y`` has the channels of ``conditioning``. Its images and the result are RGB in about [0, 1].
        """
        feature_maps = self._run_encoder(normalized_input := NormalizedInput.from_input(y))
        return self._run_decoder(y, normalized_input, feature_maps, self.mean(feature_maps[-1]))

    def quantize_for_cpu(self) -> None:
        """Quantize the two coarser levels to int8. Rounding errors at the finest level would be visibly amplified."""
        if not cpu_has_int8():
            return
        for stages, level in product((self.encoder, self.decoder), (1, 2)):
            blocks = cast(Iterable[ResidualBlock], stages[level])
            stages[level] = nn.Sequential(*(QuantizedBlock(block, block.first, block.second) for block in blocks))

    def restore_with_shuffled_latent(self, y: Tensor) -> Tensor:
        feature_maps = self._run_encoder(normalized_input := NormalizedInput.from_input(y))
        return self._run_decoder(y, normalized_input, feature_maps, self.mean(feature_maps[-1]).roll(1, 0))

    def training_pass(self, y: Tensor, dropout: float = 0.0) -> Pass:
        """Return all training outputs for ``y`` ``(B, 9, H, W)``, with the latent sampled from its posterior.

        ``y`` has the channels of the ``conditioning`` module, with RGB in about [0, 1]. ``dropout`` is ignored.
        """
        feature_maps = self._run_encoder(normalized_input := NormalizedInput.from_input(y))
        c, mean, log_var = sample_latent(self.mean(feature_maps[-1]), self.log_var(feature_maps[-1]))
        y_hat = resize_image(
            normalized_input.lowpass + self.reconstruct(c) * normalized_input.output_gain, y.shape, "nearest"
        )
        return Pass(self._run_decoder(y, normalized_input, feature_maps, c), y_hat, c, mean, log_var)
