"""Layer constructors and tensor operations that several networks use."""

import torch
from torch import Tensor, nn

from realatm.imaging import pixel_unshuffle


def build_conv(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> nn.Conv2d:
    """Return a 2-D convolution with Kaiming initialization and a zero padding of ``(kernel_size - 1) // 2`` pixels."""
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=(kernel_size - 1) // 2)
    nn.init.kaiming_normal_(layer.weight, a=0.5)
    return layer


def scale_init_weights(layer: nn.Conv2d, factor: float) -> nn.Conv2d:
    """Multiply the weight and bias of ``layer`` by ``factor`` in place, and return the layer."""
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.mul_(factor)
    return layer


def build_conv_relu_stack(channel_count: int, layer_count: int) -> list[nn.Module]:
    """Return ``layer_count`` 3×3 convolutions of ``channel_count`` channels, each followed by a ReLU.

    The convolutions are initialized near the identity, since narrow random layers would lose color and detail.
    """
    layers = [scale_init_weights(build_conv(channel_count, channel_count), 0.3) for _ in range(layer_count)]
    with torch.no_grad():
        for layer in layers:
            layer.weight[..., 1, 1] += torch.eye(channel_count)
    return [module for layer in layers for module in (layer, nn.ReLU(inplace=True))]


def compute_block_detail(image: Tensor, lowpass: Tensor) -> Tensor:
    """Return the pixel unshuffle ``(B, 4C, H/2, W/2)`` of ``image`` minus ``lowpass`` ``(B, C, H/2, W/2)``.

    ``image`` is ``(B, C, H, W)``. Each value of ``lowpass`` is subtracted from the four pixels of its 2×2 block.
    """
    return (pixel_unshuffle(image).unflatten(1, (-1, 4)) - lowpass[:, :, None]).flatten(1, 2)


def sample_latent(mean: Tensor, log_var: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return a reparameterized Gaussian sample of the latent ``c``, and the mean and log-variance used, in float32.

    Arguments and results are all ``(B, C, H, W)``. ``log_var`` is offset by -8, so that the initial posterior is narrow
    and ``c`` is informative from the first step.
    """
    mean, log_var = mean.float(), (log_var.float() - 8).clamp(-20, 4)
    return mean + torch.randn_like(mean) * (0.5 * log_var).exp(), mean, log_var
