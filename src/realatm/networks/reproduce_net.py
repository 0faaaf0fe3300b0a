"""The R-Net, which reproduces the degraded input from a restored frame (Eqs. 4 and 7)."""

import torch
from torch import Tensor, nn

from realatm.imaging import resize_image
from realatm.networks.interface import PARAMETER_MAP_COUNT
from realatm.networks.layers import build_conv, build_conv_relu_stack, scale_init_weights

CONDITIONING_LOGIT_GAIN = 30.0  # lets one linear layer converge in hundreds of steps, at the deep layers' learning rate


def _build_blur_matrices(size: int, sigmas: Tensor) -> Tensor:
    """Return a row-normalized 1-D Gaussian blur matrix for each of ``sigmas``, ``(len(sigmas), size, size)``.

    ``size`` is the length of the image axis and ``sigmas`` holds standard deviations, both in pixels.
    """
    positions = torch.arange(size, device=sigmas.device)
    weights = (-0.5 * ((positions[:, None] - positions) / sigmas[:, None, None]) ** 2).softmax(-1)
    return weights * (weights > 1e-6)  # denormal tails would slow the products tenfold


class ReproduceNet(nn.Module):
    """Blurs each pixel with a predicted convex combination of Gaussian kernels.

    The network cannot represent the identity, so the generator must sharpen to minimize the reproduction loss. It
    cannot change color, so that loss also constrains the student's colors to those of its input.

    Args:
        width: Channel count of the network that predicts the mixture weights.
        sigmas: Standard deviations of the kernels, in pixels.
        informed: Whether to condition the mixture on the degradation parameters, through the layer ``told``. This is
            an extension of the paper.
    """

    sigmas: Tensor

    def __init__(self, width: int = 16, sigmas: tuple[float, ...] = (0.7, 1.4, 2.8), informed: bool = False) -> None:
        super().__init__()
        self.register_buffer("sigmas", torch.tensor(list(sigmas)))
        self.mixture = nn.Sequential(
            nn.Conv2d(3, width, 4, 4),
            nn.ReLU(inplace=True),
            *build_conv_relu_stack(width, 2),
            build_conv(width, len(sigmas)),
        )
        self.told = scale_init_weights(build_conv(PARAMETER_MAP_COUNT, len(sigmas), 1), 0) if informed else None

    def forward(self, x_hat: Tensor, phi: Tensor | None = None) -> Tensor:
        """Return the restored frames ``x_hat``, RGB ``(B, 3, H, W)`` in [0, 1], blurred to reproduce the input.

        ``phi`` ``(B, 4, h, w)`` holds the standardized degradation parameters at any resolution. It is used only if the
        network was built with ``informed``.
        """
        height, width = x_hat.shape[2:]
        logits = self.mixture(x_hat - 0.5).float()
        if self.told is not None and phi is not None:
            logits = logits + CONDITIONING_LOGIT_GAIN * self.told(resize_image(phi, logits.shape, "area"))
        mixture_weights = resize_image(logits.softmax(1), (height, width))
        with torch.autocast(x_hat.device.type, enabled=False):
            planes = x_hat.contiguous()
            pairs = zip(
                _build_blur_matrices(height, self.sigmas), _build_blur_matrices(width, self.sigmas), strict=True
            )
            blurred_images = torch.stack(
                [vertical_matrix @ (planes @ horizontal_matrix.T) for vertical_matrix, horizontal_matrix in pairs], 1
            )
            return (blurred_images * mixture_weights.contiguous()[:, :, None]).sum(1)
