"""The optimizers of a run, gradient clipping, and Adam with orthogonalized updates."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from realatm.errors import InputError
from realatm.training.losses import Networks

WEIGHT_DECAY = 0.05  # decoupled; updates of constant norm would otherwise grow the weights without bound
MIN_ORTHOGONALIZED_DIMENSION = 16  # a weight matrix with fewer rows or columns gets Adam's update unchanged
NEWTON_SCHULZ_ITERATIONS = 5


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Return ``matrices`` ``(N, rows, columns)`` with nearly equal singular values and unchanged Frobenius norms.

    The method is Muon's quintic Newton-Schulz iteration.

    Example:
        >>> values = torch.linalg.svdvals(orthogonalize_matrices(torch.diag(torch.tensor([1.0, 0.02]))[None]))
        >>> bool(values.max() < 2 * values.min())
        True
    """
    if matrices.shape[1] > matrices.shape[2]:  # the transpose has the smaller Gram matrix
        return orthogonalize_matrices(matrices.mT).mT
    norms = matrices.norm(dim=(1, 2), keepdim=True)
    x = matrices / (norms + 1e-20)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x * (norms / (x.norm(dim=(1, 2), keepdim=True) + 1e-20))


class OrthogonalAdam(Adam):
    """Adam that equalizes the singular values of each weight matrix's update, after Muon (Jordan et al., 2024).

    It is not in the paper. Its state dict is the same as Adam's. ``torch.optim.Muon`` accepts only 2-D parameters, so
    it would need a second optimizer for all the others.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Run Adam's step, orthogonalize each matrix's update, apply weight decay, and return the closure's loss."""
        parameter_group = self.param_groups[0]
        weights_by_shape = defaultdict(list)  # weights of equal shape are batched in the matrix products
        for weight in parameter_group["params"]:
            if weight.ndim > 1 and min(len(weight), weight[0].numel()) >= MIN_ORTHOGONALIZED_DIMENSION:
                weights_by_shape[weight.shape].append(weight)
        previous_stacks = [torch.stack(weights) for weights in weights_by_shape.values()]
        loss = super().step(closure)
        decay_factor = 1 - WEIGHT_DECAY * parameter_group["lr"]
        with torch.autocast(parameter_group["params"][0].device.type, enabled=False):
            for weights, previous_stack in zip(weights_by_shape.values(), previous_stacks, strict=True):
                updates = orthogonalize_matrices((torch.stack(weights) - previous_stack).flatten(2))
                torch._foreach_copy_(
                    weights, (previous_stack * decay_factor + updates.reshape(previous_stack.shape)).unbind()
                )
        return loss


FUSED_OPTIMIZERS = (Adam, AdamW, OrthogonalAdam)
"""The classes that have a fused kernel, and that a CUDA graph can capture."""


@dataclass(frozen=True)
class OptimizerFactory:
    """An optimizer class, and its keyword ``arguments`` other than ``lr``."""

    optimizer_class: Callable[..., Optimizer] = Adam
    arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def uses_fused_kernel(self) -> bool:
        """Whether the class is one of ``FUSED_OPTIMIZERS``, and ``arguments`` select no implementation."""
        selects_implementation = self.arguments.keys() & {"fused", "foreach", "differentiable"}
        return self.optimizer_class in FUSED_OPTIMIZERS and not selects_implementation

    def create_optimizer(self, parameters: Iterable[Tensor], learning_rate: float, device: torch.device) -> Optimizer:
        """Return an optimizer of ``parameters``, which are on ``device``."""
        options = {"fused": device.type != "mps"} if self.uses_fused_kernel else {}
        return self.optimizer_class(list(parameters), lr=learning_rate, **self.arguments, **options)


@dataclass(frozen=True)
class Optimization:
    """The two optimizers of a run, and their gradient clipping.

    Args:
        generator_factory: Creates the optimizer of the generator and the R-Net.
        discriminator_factory: Creates the optimizer of the discriminators.
        max_gradient_norm: The L2 norm to which each optimizer's gradient is clipped. ``None`` disables clipping.
    """

    generator_factory: OptimizerFactory = field(default_factory=OptimizerFactory)
    discriminator_factory: OptimizerFactory = field(default_factory=OptimizerFactory)
    max_gradient_norm: float | None = None

    def __post_init__(self) -> None:
        if (norm := self.max_gradient_norm) is not None and not (type(norm) in (int, float) and norm > 0):
            raise InputError(f"gradient_clip is {norm!r}; it must be a number above 0, or null")

    @property
    def is_capturable(self) -> bool:
        """Whether a CUDA graph can capture the steps of both optimizers."""
        return self.generator_factory.uses_fused_kernel and self.discriminator_factory.uses_fused_kernel

    def create_optimizers(self, networks: Networks, learning_rate: float, device: torch.device) -> list[Optimizer]:
        """Return the optimizer of the generator and the R-Net, then that of the discriminators."""
        generator_parameters = [*networks.generator.parameters(), *networks.reproducer.parameters()]
        return [
            self.generator_factory.create_optimizer(generator_parameters, learning_rate, device),
            self.discriminator_factory.create_optimizer(networks.discriminators.parameters(), learning_rate, device),
        ]

    def clip_gradients(self, optimizer: Optimizer, scaler: torch.amp.GradScaler | None) -> None:
        """Clip the gradients of ``optimizer``, which under fp16 still include the loss scale of ``scaler``."""
        if self.max_gradient_norm is not None:
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            torch.nn.utils.clip_grad_norm_(parameters, self.max_gradient_norm * (scaler.get_scale() if scaler else 1))


def set_optimizer_options(optimizer: Optimizer, **options: Any) -> None:
    """Set ``options``, such as ``lr``, in every parameter group of ``optimizer``."""
    for group in optimizer.param_groups:
        group.update(options)
