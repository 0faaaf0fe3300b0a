"""Loss terms that the ``extra_losses`` config section adds to the generator's objective."""

import torch
from torch import Tensor, nn

from realatm.data.crops import Batch
from realatm.errors import InputError
from realatm.networks.conditioning import FUSED_CHANNELS
from realatm.training.losses import LossTerms


class ExtraLosses(nn.Module):
    """Applies each criterion as ``criterion(x_hat, reference)``, both float32 ``(B, 3, H, W)``, nominally in [0, 1].

    The reference is the ground truth for the teacher, and the real input for the student.

    Args:
        criteria: The modules that return a scalar loss, by term name. They are frozen, and in evaluation mode.
        term_weights: The weight of each term, keyed by ``DOMAIN/NAME``. A term of weight 0 is not computed.
    """

    def __init__(self, criteria: dict[str, nn.Module], term_weights: dict[str, float]) -> None:
        super().__init__()
        self.criteria = nn.ModuleList(criterion.requires_grad_(False).eval() for criterion in criteria.values())
        self.term_names, self.term_weights = list(criteria), term_weights

    def forward(self, batch: Batch, restored: dict[str, Tensor]) -> LossTerms:
        """Return the unweighted terms, keyed by ``DOMAIN/NAME``. ``restored`` maps each domain to its ``x_hat``."""
        terms = LossTerms()
        for name, criterion in zip(self.term_names, self.criteria, strict=True):
            for domain, x_hat in restored.items():
                if not self.term_weights[f"{domain}/{name}"]:
                    continue
                reference = batch["x"] if domain == "teacher" else batch["real"][:, FUSED_CHANNELS]
                # Contiguous copies let the criterion call `view` or write in place.
                inputs = [image.float().clone(memory_format=torch.contiguous_format) for image in (x_hat, reference)]
                with torch.autocast(x_hat.device.type, enabled=False):
                    term = criterion(*inputs)
                _validate_term(name, term, x_hat.requires_grad)
                terms[f"{domain}/{name}"] = term
        return terms


def _validate_term(name: str, term: object, needs_gradient: bool) -> None:
    """Raise ``InputError`` unless ``term`` is a scalar tensor, which must be differentiable if ``needs_gradient``."""
    if not isinstance(term, Tensor) or term.ndim:
        actual = f"shape {tuple(term.shape)}" if isinstance(term, Tensor) else f"a {type(term).__name__}"
        raise InputError(f"extra_losses.{name} returned {actual}; it must return a scalar tensor")
    if needs_gradient and not term.requires_grad:
        raise InputError(f"extra_losses.{name} returned a tensor without a gradient; compute it from x_hat")
