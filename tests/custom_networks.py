"""Examples of user-defined networks, for the tests of custom generators."""

import torch
from torch import nn

from realatm.networks import Pass


class IrregularNetwork(nn.Module):
    """Uses global pooling, calls ``view`` on its input and modifies it, and has a frozen layer and a BatchNorm."""

    multiple = 4

    def __init__(self, blocks=2, widths=(4, 4)):
        super().__init__()
        self.blocks = blocks
        self.down = nn.Conv2d(3, widths[0], 4, 4).requires_grad_(False)
        self.up = nn.Sequential(nn.BatchNorm2d(widths[0]), nn.ConvTranspose2d(widths[0], 3, 4, 4))

    def forward(self, y):
        mean = y.view(len(y), -1).mean(1).view(-1, 1, 1, 1)
        y -= mean
        return y + 1.1 * mean + 0.05 * self.up(self.down(y))


class VariationalNetwork(nn.Module):
    """Takes all nine conditioning channels, and has every optional training output."""

    guided = True

    def __init__(self):
        super().__init__()
        self.encoder, self.param = nn.Conv2d(9, 8, 2, 2), nn.Conv2d(4, 4, 1)
        self.decoder = nn.ConvTranspose2d(4, 6, 2, 2)

    def training_pass(self, y):
        mean, log_var = self.encoder(y).chunk(2, 1)
        c = mean + torch.randn_like(mean) * (log_var / 2).exp() * self.training
        residual, y_hat = self.decoder(c).chunk(2, 1)
        return Pass(y[:, :3] + 0.01 * residual, y_hat, c, mean, log_var)

    def forward(self, y):
        return self.training_pass(y).x_hat


class UnpaddedConvolution(nn.Conv2d):
    """An invalid generator, whose output is smaller than its input."""

    def __init__(self):
        super().__init__(3, 3, 3)
