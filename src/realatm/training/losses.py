"""The losses of Eqs. 1 to 14. Every squared norm is a mean, so the loss weights do not depend on the crop size.

``x`` is the ground truth, ``y`` the degraded input and ``x_hat`` the restored image, all ``(B, 3, H, W)`` in [0, 1].
Every loss is a scalar tensor.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.utils import parametrize

from realatm.data.crops import Batch
from realatm.errors import InputError
from realatm.imaging import apply_box_filter, average_pool
from realatm.networks import BaseGenerator, Pass
from realatm.networks.conditioning import FUSED_CHANNELS
from realatm.networks.discriminator import CustomDiscriminatorPair, DiscriminatorPair
from realatm.networks.reproduce_net import ReproduceNet
from realatm.training.perceptual import PerceptualLoss

LossTerms = dict[str, Tensor]
FIDELITY_TERMS = ("pixel", "structure", "perceptual")
"""The terms that compare ``x_hat`` with a ground truth or a distillation target."""
BUILTIN_TERM_NAMES = (
    *FIDELITY_TERMS,
    "adversarial",
    "discriminator",
    "reproduce",
    "kl",
    "reconstruction",
    "degradation",
)
BALANCE_REFERENCE_MSE, BALANCE_EPSILON = 1e-3, 1e-4
"""Sample reweighting multiplies each MSE by ``(BALANCE_REFERENCE_MSE / (MSE + BALANCE_EPSILON)) ** balance``."""
SSIM_C2 = 9e-4  # SSIM's stabilizing constant, 0.03 ** 2 for values in [0, 1]
CONTRAST_TARGET_STD = 0.12  # the standard deviation that contrast stretching aims for, for values in [0, 1]


@dataclass(frozen=True)
class LossWeights:
    """λ1 to λ5, then the scales that the paper leaves unspecified. ``conf/loss/paper.yaml`` documents each field."""

    adversarial: float
    reproduce_teacher: float
    vae: float
    degradation: float
    reproduce_student: float
    perceptual_scale: float
    kl_scale: float
    degradation_scale: float
    balance: float = 0.0
    structure: float = 0.0
    dropout: float = 0.0
    stretch: float = 1.0
    identity: float = 0.0
    distillation: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (isinstance(value, int | float) and value >= 0):
                raise InputError(f"loss.{name} is {value!r}; it must be a number of at least 0")

    def get_term_weights(self) -> dict[str, float]:
        """Return the effective weight of each term of Eqs. 12 and 13, keyed by ``DOMAIN/TERM``."""
        common = {"adversarial": self.adversarial, "kl": self.vae * self.kl_scale, "reconstruction": self.vae}
        teacher = common | {"pixel": 1.0, "perceptual": self.perceptual_scale, "reproduce": self.reproduce_teacher}
        teacher["degradation"] = self.degradation * self.degradation_scale
        if self.structure:
            teacher["structure"] = self.structure
        student = common | {"reproduce": self.reproduce_student}
        if self.distillation:
            student |= {name: self.distillation * teacher[name] for name in FIDELITY_TERMS if name in teacher}
        domains = {"teacher": teacher, "student": student}
        return {f"{domain}/{name}": weight for domain, weights in domains.items() for name, weight in weights.items()}


def compute_total_loss(terms: LossTerms, term_weights: dict[str, float]) -> Tensor:
    """Return the sum (Eq. 11) of the unweighted ``terms``, each multiplied by its entry in ``term_weights``."""
    return torch.stack([term_weights[name] * value for name, value in terms.items()]).sum()


def compute_gaussian_kl(mean: Tensor, log_var: Tensor) -> Tensor:
    """Return KL(q(c | y) ‖ N(0, I)) averaged over the latent's elements: the first term of Eqs. 8 and 9.

    ``mean`` and ``log_var`` parameterize the Gaussian posterior q, and have the shape of the latent ``c``.

    Example:
        >>> compute_gaussian_kl(torch.ones(1), torch.zeros(1))
        tensor(0.5000)
    """
    return 0.5 * (mean.square() + log_var.exp() - 1 - log_var).mean()


def compute_pixel_loss(x_hat: Tensor, x: Tensor, balance: float = 0.0) -> Tensor:
    """Return the mean squared error, the first term of Eq. 1.

    ``balance`` (not in the paper) is the exponent of an inverse-MSE weight on each sample. At 1, the samples
    contribute to the gradient as they do for the mean PSNR.
    """
    sample_mse = (x_hat - x).square().mean((1, 2, 3))
    sample_weights = (BALANCE_REFERENCE_MSE / (sample_mse.detach() + BALANCE_EPSILON)) ** balance
    return (sample_mse * sample_weights).mean()


def compute_structure_loss(x_hat: Tensor, x: Tensor) -> Tensor:
    """Return 1 minus SSIM's contrast-structure factor, on 6×6 windows of the channel mean (not in the paper).

    Unlike the MSE, this term penalizes the loss of low-contrast texture.
    """
    a, b = x_hat.mean(1, keepdim=True), x.mean(1, keepdim=True)
    moments = apply_box_filter(average_pool(torch.cat([a, b, a * b, a * a + b * b], 1), 2), 1)[..., 1:-1, 1:-1]
    mean_a, mean_b, mean_product, mean_square_sum = moments.unbind(1)
    covariance = mean_product - mean_a * mean_b
    variance_sum = mean_square_sum - mean_a**2 - mean_b**2
    return 1 - ((2 * covariance + SSIM_C2) / (variance_sum + SSIM_C2)).mean()


def stretch_contrast(x_hat: Tensor, x: Tensor, max_gain: float) -> tuple[Tensor, Tensor]:
    """Return ``x_hat`` and ``x``, each sample scaled about the channel means of ``x`` by a gain of 1 to ``max_gain``.

    The gain brings the standard deviation of ``x`` toward ``CONTRAST_TARGET_STD``, so that blur in a low-contrast
    (hazy) scene also contributes to the loss. This is not in the paper.
    """
    if max_gain <= 1:
        return x_hat, x
    mean = x.mean((2, 3), keepdim=True)
    gain = (CONTRAST_TARGET_STD / ((x - mean).std((1, 2, 3), keepdim=True) + 1e-6)).clamp(1, max_gain)
    return mean + gain * (x_hat - mean), mean + gain * (x - mean)


def apply_target_confidence(x_hat: Tensor, batch: Batch) -> Tensor:
    """Return ``x_hat`` with its error against ``batch["target"]`` scaled by ``batch["confidence"]``.

    The confidence is a ``(B, 1, H, W)`` map in [0, 1].
    """
    return batch["target"].lerp(x_hat.float(), batch["confidence"])


def _compute_fidelity_terms(x_hat: Tensor, x: Tensor, perceptual: PerceptualLoss, weights: LossWeights) -> LossTerms:
    """Return the unweighted ``pixel`` term, and ``perceptual`` and ``structure`` if their weight is nonzero.

    The restoration ``x_hat`` and the ground truth ``x`` are ``(B, 3, H, W)``. Both are contrast-stretched first.
    """
    x_hat, x = stretch_contrast(x_hat, x, weights.stretch)
    terms = {"pixel": compute_pixel_loss(x_hat, x, weights.balance)}
    if weights.structure:
        terms["structure"] = compute_structure_loss(x_hat, x)
    if weights.perceptual_scale:
        terms["perceptual"] = perceptual(x_hat, x)
    return terms


def compute_adversarial_loss(fake_logits: Tensor) -> Tensor:
    """Return the generator's non-saturating GAN loss, −log D(x̂) (Eqs. 2 and 5), from D's logits of any shape."""
    return F.softplus(-fake_logits).mean()


def compute_discriminator_loss(clean_logits: Tensor, fake_logits: Tensor) -> Tensor:
    """Return the discriminator's GAN loss, −log D(x) − log(1 − D(x̂)) (Eqs. 3 and 6).

    ``clean_logits`` and ``fake_logits`` are the outputs of D for ``x`` and for ``x_hat``, of any shape.
    """
    return F.softplus(-clean_logits).mean() + F.softplus(fake_logits).mean()


class Networks(nn.Module):
    """The trainable networks of Figure 2, with their loss terms.

    A ``domain`` is ``"teacher"`` (inputs with a ground truth) or ``"student"`` (real inputs without one).
    """

    def __init__(
        self,
        generator: BaseGenerator,
        reproducer: ReproduceNet,
        discriminators: DiscriminatorPair | CustomDiscriminatorPair,
    ) -> None:
        super().__init__()
        self.generator, self.reproducer, self.discriminators = generator, reproducer, discriminators

    def _reproduce_degradation(self, domain: str, outputs: Pass, batch: Batch) -> Tensor:
        """Return the R-Net's estimate, ``(B, 3, H, W)``, of the degraded input of ``domain``.

        An R-Net that is conditioned on the degradation is trained only on the ground truth, and is frozen for the
        student.
        """
        if self.reproducer.told is None:
            return self.reproducer(outputs.x_hat)
        if domain == "teacher":
            return self.reproducer(batch.get("tilted", batch["x"]), batch.get("phi"))
        phi = None if outputs.c is None or self.generator.param is None else self.generator.param(outputs.c).detach()
        frozen_parameters = {name: parameter.detach() for name, parameter in self.reproducer.named_parameters()}
        return functional_call(self.reproducer, frozen_parameters, (outputs.x_hat, phi))

    def _compute_domain_terms(
        self, domain: str, outputs: Pass, batch: Batch, perceptual: PerceptualLoss, weights: LossWeights
    ) -> LossTerms:
        """Return the unweighted terms of Eq. 12 (teacher) or 13 (student), keyed by ``DOMAIN/TERM``."""
        is_teacher, terms = domain == "teacher", {}
        degraded_input = batch["y" if is_teacher else "real"][:, FUSED_CHANNELS]
        if weights.adversarial:
            fake_logits = self.discriminators.get_submodule(domain)(outputs.x_hat)
            terms["adversarial"] = compute_adversarial_loss(fake_logits)  # Eqs. 2, 5
        if weights.reproduce_teacher if is_teacher else weights.reproduce_student:
            reproduced_input = self._reproduce_degradation(domain, outputs, batch)
            terms["reproduce"] = F.mse_loss(reproduced_input, degraded_input)  # Eqs. 4, 7
        if outputs.mean is not None and outputs.log_var is not None:
            terms["kl"] = compute_gaussian_kl(outputs.mean, outputs.log_var)  # Eqs. 8, 9
        if outputs.y_hat is not None:
            terms["reconstruction"] = F.mse_loss(outputs.y_hat, degraded_input)
        if is_teacher:
            terms |= _compute_fidelity_terms(outputs.x_hat, batch["x"], perceptual, weights)
            if "phi" in batch and outputs.c is not None and self.generator.param is not None:
                terms["degradation"] = F.mse_loss(self.generator.param(outputs.c).float(), batch["phi"])  # Eq. 10
        elif weights.distillation:
            masked_x_hat = apply_target_confidence(outputs.x_hat, batch)
            terms |= _compute_fidelity_terms(masked_x_hat, batch["target"], perceptual, weights)
        return {f"{domain}/{name}": term for name, term in terms.items()}

    def compute_generator_losses(
        self, batch: Batch, perceptual: PerceptualLoss, weights: LossWeights
    ) -> tuple[LossTerms, dict[str, Tensor]]:
        """Return the unweighted terms of Eqs. 12 and 13, and each domain's ``x_hat``.

        The terms are keyed by ``DOMAIN/TERM``. ``batch`` has ``x`` and ``y``, and ``real`` if the student is trained.
        A term is omitted if it needs an output that the generator does not provide.
        """
        y, real = batch["y"], batch.get("real")
        inputs = y if real is None else torch.cat([y, real])  # one forward pass for both domains
        outputs = self.generator.training_pass(inputs.contiguous(memory_format=torch.channels_last), weights.dropout)
        outputs_by_domain = {"teacher": outputs.select_samples(slice(len(y)))}
        if real is not None:
            outputs_by_domain["student"] = outputs.select_samples(slice(len(y), None))
        terms = LossTerms()
        with parametrize.cached():  # applies spectral normalization to the shared layers only once
            for domain, domain_outputs in outputs_by_domain.items():
                terms |= self._compute_domain_terms(domain, domain_outputs, batch, perceptual, weights)
        return terms, {domain: domain_outputs.x_hat for domain, domain_outputs in outputs_by_domain.items()}

    def compute_discriminator_losses(self, x: Tensor, restored: dict[str, Tensor]) -> LossTerms:
        """Return the terms of Eq. 14, keyed by ``DOMAIN/discriminator``, with ``x`` as the real class.

        ``restored`` maps each domain to its ``x_hat``.
        """
        terms = {}
        with parametrize.cached():
            for domain, x_hat in restored.items():
                inputs = torch.cat([x, x_hat.detach()]).contiguous(memory_format=torch.channels_last)
                logits = self.discriminators.get_submodule(domain)(inputs)
                terms[f"{domain}/discriminator"] = compute_discriminator_loss(logits[: len(x)], logits[len(x) :])
        return terms
