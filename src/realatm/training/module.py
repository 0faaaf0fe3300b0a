"""The LightningModule: one generator step and one discriminator step for each batch (Section 2.3)."""

import math
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor

from realatm.cuda_graphs import CudaGraphRunner
from realatm.data.crops import Batch
from realatm.errors import InputError
from realatm.imaging import warp_by_flow
from realatm.metrics.fidelity import compute_psnr, compute_ssim
from realatm.metrics.no_reference import compute_added_noise, compute_color_drift, compute_edge_gain
from realatm.networks.conditioning import FUSED_CHANNELS
from realatm.networks.ddf import apply_ddf_shifted, use_ddf_backend
from realatm.networks.serialization import save_model
from realatm.optics.simulator import NO_TURBULENCE_PARAMETERS
from realatm.runtime import derive_seed
from realatm.training.averaging import get_averaged_module
from realatm.training.divergence import DivergenceError
from realatm.training.extra_losses import ExtraLosses
from realatm.training.losses import LossTerms, Networks, apply_target_confidence, compute_total_loss
from realatm.training.optimizer import Optimization, set_optimizer_options
from realatm.training.perceptual import PerceptualLoss
from realatm.training.recipe import Recipe

CHECKPOINT_FORMAT = 1
SEED_FUNCTIONS = {"cpu": torch.default_generator.manual_seed, "cuda": torch.cuda.manual_seed}
"""The seeding function of each device type. ``torch.manual_seed`` seeds every device type, which takes milliseconds."""
NO_REFERENCE_METRICS = {
    "added_noise": compute_added_noise,
    "edge_gain": compute_edge_gain,
    "colour_drift": compute_color_drift,
}
"""Metrics of a restored real frame against its input."""
TARGET_METRICS = {"psnr": compute_psnr, "ssim": compute_ssim}
"""Metrics of a restored real frame against its distillation target."""


class RealATM(LightningModule):
    """Trains the generator as the teacher, and also as the student on batches that contain real frames.

    All randomness derives from ``seed``, the iteration and the rank, so a resumed run reproduces an uninterrupted one.

    Args:
        has_student: Whether real frames are trained on, and not only used for validation.
        use_cuda_graphs: Whether to replay each step as a CUDA graph, where the trainer allows it.
    """

    def __init__(
        self,
        networks: Networks,
        perceptual: PerceptualLoss,
        recipe: Recipe,
        optimization: Optimization,
        extra_losses: ExtraLosses,
        has_student: bool,
        seed: int,
        use_cuda_graphs: bool = True,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.networks, self.perceptual, self.recipe = networks, perceptual, recipe
        self.loss_weights, self.schedule = recipe.loss, recipe.schedule
        self.optimization, self.extra_losses = optimization, extra_losses
        self.term_weights = recipe.loss.get_term_weights() | extra_losses.term_weights
        self.has_student, self.seed, self.use_cuda_graphs = has_student, seed, use_cuda_graphs
        self.iteration = 0  # Lightning's global_step counts the steps of both optimizers

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        """Return the optimizer of the generator and the R-Net, then that of the discriminators."""
        return self.optimization.create_optimizers(self.networks, self.schedule.rate, self.device)

    def save_model(self, path: Path) -> None:
        """Write the networks, or their average if a callback maintains one, and the recipe to a model file."""
        networks = get_averaged_module(self).networks
        save_model(path, networks.generator.architecture, networks, self.recipe.to_dict())

    def add_simulated_inputs(self, batch: Batch, seed: int, identity_fraction: float = 0.0) -> Batch:
        """Return ``batch`` with a simulated input ``y`` and its degradation maps ``phi``, unless it has a ``y``.

        ``y`` is ``(B, 3, H, W)`` in [0, 1], and ``phi`` is ``(B, 4, H/2, W/2)``. ``x`` is replaced by its grayscale or
        hazy variant, and a conditioned R-Net also gets ``tilted``, which is ``x`` with only the tilt applied.
        Each sample is left undegraded with probability ``identity_fraction``, which trains the generator to preserve
        sharp images.
        """
        if "y" in batch:
            return batch
        simulator, camera = self.recipe.turbulence, self.recipe.camera
        with torch.autocast(self.device.type, enabled=False):
            rng = torch.Generator(self.device).manual_seed(seed)
            x = camera.apply_scene_appearance(batch["x"], rng)
            simulation = simulator(x, rng)
            y, phi = camera.apply_sensor_model(simulation.y, seed + 1), simulator.compute_parameter_maps(simulation)
            tilt = simulation.tilt
            if identity_fraction:
                is_identity = torch.rand(len(x), 1, 1, 1, generator=rng, device=self.device) < identity_fraction
                y, tilt = x.where(is_identity, y), tilt * ~is_identity
                phi = phi.new_tensor(NO_TURBULENCE_PARAMETERS).view(-1, 1, 1).where(is_identity, phi)
            if self.networks.reproducer.told is not None:  # a conditioned R-Net models blur, but not tilt
                batch = batch | {"tilted": warp_by_flow(x, -tilt, "cubic", "mirror")}
            return batch | {"x": x, "y": y, "phi": phi}

    def compute_generator_losses(self, batch: Batch) -> tuple[LossTerms, dict[str, Tensor]]:
        """Return the unweighted loss terms of ``batch``, keyed by ``DOMAIN/TERM``, and each domain's ``x_hat``."""
        terms, restored = self.networks.compute_generator_losses(batch, self.perceptual, self.loss_weights)
        return terms | self.extra_losses(batch, restored), restored

    def on_train_start(self) -> None:
        # A CUDA graph cannot capture the synchronization that loss scaling and multiple ranks require.
        is_capturable = self.trainer.world_size == 1 and self.trainer.scaler is None and self.device.type == "cuda"
        self.graph_runner = CudaGraphRunner(self.update_networks) if self.use_cuda_graphs and is_capturable else None

    def training_step(self, batch: Batch) -> None:
        """Update the networks on ``batch`` and log the loss terms. Raise ``DivergenceError`` if one is not finite."""
        seed = derive_seed(self.seed, self.iteration, self.global_rank)
        learning_rate = self.schedule(self.iteration)
        SEED_FUNCTIONS.get(self.device.type, torch.manual_seed)(seed + 2)
        inputs = self.add_simulated_inputs(batch, seed, self.loss_weights.identity)
        if self.graph_runner:
            terms = self.graph_runner(inputs | {"learning_rate": torch.full((), learning_rate, device=self.device)})
        else:
            terms = self.update_networks(inputs)
        values = self.trainer.strategy.reduce(torch.stack(list(terms.values())))  # so that all ranks detect a NaN
        losses = dict(zip(terms, values.tolist(), strict=True))
        for name, value in losses.items():
            if not math.isfinite(value):
                remedy = "start a run from the last checkpoint, which is intact, with a lower schedule.rate"
                raise DivergenceError(f"{name} became {value} at iteration {self.iteration}; {remedy}")
        self.iteration += 1
        if self.loggers and self.iteration % self.trainer.log_every_n_steps == 0:  # type: ignore[attr-defined]
            # Unused terms are logged as zero, so that all runs have the same keys.
            discriminator_keys = [f"{prefix}/discriminator" for prefix in ("teacher", "student", "total")]
            defaults = dict.fromkeys([*self.term_weights, *discriminator_keys], 0.0)
            for logger in self.loggers:
                logger.log_metrics(defaults | losses | {"rate": learning_rate}, self.iteration)

    def update_networks(self, inputs: Batch) -> LossTerms:
        """Run the generator step and the discriminator step on ``inputs``, and return their detached loss terms.

        The keys are ``DOMAIN/TERM``, ``total/generator`` and, with an adversarial term, ``total/discriminator``.
        """
        g_optimizer, d_optimizer = self.optimizers()  # type: ignore[attr-defined]
        graph_learning_rate = inputs.get("learning_rate")
        with self.toggled_optimizer(g_optimizer):
            terms, restored = self.compute_generator_losses(inputs)
            terms["total/generator"] = compute_total_loss(terms, self.term_weights)  # Eq. 11
            self.step_optimizer(g_optimizer, terms["total/generator"], graph_learning_rate)
        if self.loss_weights.adversarial:
            with self.toggled_optimizer(d_optimizer):
                discriminator_terms = self.networks.compute_discriminator_losses(inputs["x"], restored)
                total = torch.stack(list(discriminator_terms.values())).sum()  # Eq. 14
                terms |= discriminator_terms | {"total/discriminator": total}
                self.step_optimizer(d_optimizer, total, graph_learning_rate, self.schedule.discriminator_factor)
        return {name: value.detach() for name, value in terms.items()}

    def step_optimizer(
        self, optimizer: Any, loss: Tensor, graph_learning_rate: Tensor | None, rate_multiplier: float = 1.0
    ) -> None:
        """Backpropagate ``loss`` and step ``optimizer`` at ``rate_multiplier`` times the scheduled learning rate.

        A CUDA graph reads the rate from the tensor ``graph_learning_rate``. The eager options are restored after the
        step, so that a checkpoint resumes on any device.
        """
        optimizer.zero_grad()
        self.manual_backward(loss)
        self.optimization.clip_gradients(optimizer, self.trainer.scaler)
        eager_options = {"lr": rate_multiplier * self.schedule(self.iteration), "capturable": False}
        if graph_learning_rate is None:
            set_optimizer_options(optimizer, **eager_options)
        else:
            set_optimizer_options(optimizer, lr=rate_multiplier * graph_learning_rate, capturable=True)
        optimizer.step()
        set_optimizer_options(optimizer, **eager_options)

    def disable_compilation(self) -> AbstractContextManager[None]:
        """Return a context in which DDF runs eagerly on CUDA, since compiling takes longer than a validation."""
        return use_ddf_backend(apply_ddf_shifted) if self.device.type == "cuda" else nullcontext()

    def compute_scores(self, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        """Return the batch means of the metrics of the restored ``y``, and of ``y`` itself, against ``x``.

        ``x`` is ``(B, 3, H, W)`` in [0, 1], and ``y`` has the generator's input channels. The keys are ``psnr`` (dB),
        ``ssim``, ``vgg``, ``input_psnr``, ``input_ssim`` and ``latent_gain``, which is the PSNR that is lost
        when each sample gets the latent ``c`` of another sample, or NaN if the generator does not support that.
        """
        x_hat = self.networks.generator(y).clamp(0, 1)
        scores = {"psnr": compute_psnr(x_hat, x), "ssim": compute_ssim(x_hat, x), "vgg": self.perceptual(x_hat, x)}
        scores |= {
            "input_psnr": compute_psnr(y[:, FUSED_CHANNELS], x),
            "input_ssim": compute_ssim(y[:, FUSED_CHANNELS], x),
        }
        shuffled_x_hat = self.networks.generator.restore_with_shuffled_latent(y)
        shuffled_psnr = math.nan if shuffled_x_hat is None else compute_psnr(shuffled_x_hat.clamp(0, 1), x)
        scores["latent_gain"] = scores["psnr"] - shuffled_psnr
        return {name: value.mean() for name, value in scores.items()}

    def compute_real_scores(self, batch: Batch) -> dict[str, Tensor]:
        """Return the batch mean of each of ``NO_REFERENCE_METRICS`` for the restored ``batch["real"]``, by name.

        ``TARGET_METRICS`` are included if ``batch`` has a distillation ``target``.
        """
        x_hat = self.networks.generator(batch["real"]).clamp(0, 1)
        scores = {
            name: metric(x_hat, batch["real"][:, FUSED_CHANNELS]) for name, metric in NO_REFERENCE_METRICS.items()
        }
        if "target" in batch:
            masked_x_hat = apply_target_confidence(x_hat, batch)
            scores |= {name: metric(masked_x_hat, batch["target"]) for name, metric in TARGET_METRICS.items()}
        return {name: value.mean() for name, value in scores.items()}

    def _evaluate_batch(self, stage: str, batch: Batch, batch_index: int) -> None:
        """Log the float32 scores of ``batch`` under ``stage``, which is ``"val"`` or ``"test"``.

        The simulated degradation is seeded only by ``stage`` and ``batch_index``, so all runs get the same inputs.
        """
        with torch.autocast(self.device.type, enabled=False), self.disable_compilation():
            batch = self.add_simulated_inputs(batch, derive_seed(stage, batch_index))
            scores = self.compute_scores(batch["x"], batch["y"])
            metrics: dict[str, Any] = {f"{stage}/{name}": value for name, value in scores.items()}
            if stage == "val":
                metrics |= {f"real/{name}": math.nan for name in (*NO_REFERENCE_METRICS, *TARGET_METRICS)}
            if "real" in batch:
                metrics |= {f"real/{name}": value for name, value in self.compute_real_scores(batch).items()}
        # Every rank evaluates the full dataset, so no reduction across ranks is needed.
        self.log_dict(metrics, batch_size=len(batch["x"]), logger=False)

    def validation_step(self, batch: Batch, batch_index: int) -> None:
        self._evaluate_batch("val", batch, batch_index)

    def test_step(self, batch: Batch, batch_index: int) -> None:
        self._evaluate_batch("test", batch, batch_index)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["realatm"] = {"format": CHECKPOINT_FORMAT, "iteration": self.iteration}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if (saved_format := checkpoint["realatm"]["format"]) > CHECKPOINT_FORMAT:
            raise InputError(
                f"the checkpoint has format {saved_format}, newer than {CHECKPOINT_FORMAT}; upgrade realatm"
            )
        self.iteration = checkpoint["realatm"]["iteration"]
