"""Examples of user-defined training parts."""

import torch
from lightning import Callback
from torch import nn


class KeywordNetwork(nn.Conv2d):
    """A generator that accepts and records any keyword argument."""

    def __init__(self, **arguments):
        super().__init__(3, 3, 1)
        self.arguments = arguments


class LinearDiscriminator(nn.Module):
    """Returns one logit per image, and calls ``view`` on its input."""

    def __init__(self, size=32):
        super().__init__()
        self.linear = nn.Linear(3 * size * size, 1)

    def forward(self, x):
        return self.linear(x.view(len(x), -1))


class SignDescent(torch.optim.Optimizer):
    """Moves each weight by the learning rate. It has one parameter group for each tensor."""

    def __init__(self, parameters, lr):
        super().__init__([{"params": [parameter]} for parameter in parameters], {"lr": lr})

    @torch.no_grad()
    def step(self, closure):
        closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter -= group["lr"] * parameter.grad.sign()


class DetachedLoss(nn.Module):
    """An invalid loss term, which has no gradient."""

    def forward(self, x_hat, reference):
        return (x_hat.detach() - reference).abs().mean()


class StemRecorder(Callback):
    """Records the generator's first weight tensor after each iteration, and during the latest validation and test."""

    def __init__(self):
        self.history = []

    @staticmethod
    def copy_stem(module):
        return module.networks.generator.stem.weight.detach().clone()

    def on_train_batch_end(self, trainer, module, *_):
        self.history.append(self.copy_stem(module))

    def on_validation_batch_start(self, trainer, module, *_):
        self.validation_weight = self.copy_stem(module)

    def on_test_batch_start(self, trainer, module, *_):
        self.test_weight = self.copy_stem(module)
