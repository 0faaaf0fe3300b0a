"""Writes the scores, the gradient norms, result tables and preview images after each validation."""

import json
import math
from pathlib import Path
from typing import Any, cast

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger

from realatm.atomic_write import atomic_write
from realatm.data.crops import Batch
from realatm.metrics.noise_control import NOISE_CONTROL, RAW_INPUT
from realatm.training.callbacks.previews import build_panels, write_previews
from realatm.training.callbacks.real_scores import INPUT_PREFIX, NOISE_CONTROL_PREFIX, RESTORED_PREFIX
from realatm.training.module import RealATM

MAX_GRADIENT_SAMPLES = 4  # the gradient norms need one forward and backward pass for each term


def compute_gradient_norms(module: RealATM, batch: Batch) -> dict[str, float]:
    """Return the L2 norm of each weighted loss term's gradient with respect to the generator's parameters.

    The norms show how much each term contributes to training. An unused term has a norm of 0.
    """
    subset = {key: value[:MAX_GRADIENT_SAMPLES] for key, value in batch.items() if module.has_student or key != "real"}
    batch = module.add_simulated_inputs(subset, 0)
    parameters = [parameter for parameter in module.networks.generator.parameters() if parameter.requires_grad]
    term_weights = module.term_weights
    norms = {f"gradient/{name}": 0.0 for name in term_weights}
    for name in module.compute_generator_losses(batch)[0]:
        with torch.enable_grad():  # one forward pass for each term, because a compiled backward pass frees its graph
            term = module.compute_generator_losses(batch)[0][name]
            gradients = [grad for grad in torch.autograd.grad(term, parameters, allow_unused=True) if grad is not None]
        norms[f"gradient/{name}"] = term_weights[name] * float(torch.nn.utils.get_total_norm(gradients))
    return norms


def _log_wandb_tables(logger: WandbLogger, scores: dict[str, float], model_label: str, iteration: int) -> None:
    """Log ``scores`` as the table ``scores``, and as the rows of the paper's Tables 1 and 2 for ``model_label``.

    ``table1`` has the validation pairs' scores until the test pairs' replace them. ``table2`` has real footage's.
    """
    logger.log_table("scores", ["score", "value"], [list(item) for item in scores.items()], step=iteration)
    stage = "test" if "test/psnr" in scores else "val"
    prefixes = {RAW_INPUT: f"{stage}/input_", model_label: f"{stage}/"}
    rows = [[label, stage, scores[f"{prefix}psnr"], scores[f"{prefix}ssim"]] for label, prefix in prefixes.items()]
    logger.log_table("table1", ["Method", "Split", "PSNR", "SSIM"], rows, step=iteration)
    if stage == "val":
        prefixes = {RAW_INPUT: INPUT_PREFIX, NOISE_CONTROL: NOISE_CONTROL_PREFIX, model_label: RESTORED_PREFIX}
        rows = [[label, scores[f"{prefix}brisque"], scores[f"{prefix}piqe"]] for label, prefix in prefixes.items()]
        logger.log_table("table2", ["Method", "BRISQUE", "PIQE"], rows, step=iteration)


class ValidationReporter(Callback):
    """Writes scores to the loggers, W&B tables and ``scores.json``, and previews the first validation batch.

    ``model_label`` names the model's row in the tables.
    """

    def __init__(self, run_directory: Path, model_label: str) -> None:
        self.run_directory, self.model_label = run_directory, model_label
        self.gradient_norms: dict[str, float] = {}

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        module: LightningModule,
        outputs: Any,
        batch: Batch,
        batch_index: int,
        dataloader_index: int = 0,
    ) -> None:
        module = cast(RealATM, module)
        if batch_index or not trainer.is_global_zero:
            return
        with module.disable_compilation():
            self.gradient_norms = compute_gradient_norms(module, batch)
            panels = build_panels(module.networks.generator, module.add_simulated_inputs(batch, 0))
        write_previews(panels, self.run_directory, trainer.loggers, module.iteration)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        iteration = cast(RealATM, module).iteration
        scores = {name: float(value) for name, value in trainer.callback_metrics.items()}
        for logger in trainer.loggers:
            logger.log_metrics(scores | self.gradient_norms, iteration)
            logger.save()
            if isinstance(logger, WandbLogger):
                _log_wandb_tables(logger, scores, self.model_label, iteration)
        self.gradient_norms = {}
        path = self.run_directory / "scores.json"
        valid_scores = {name: value for name, value in scores.items() if not math.isnan(value)}  # JSON has no NaN
        with atomic_write(path) as temporary_path:
            previous_scores = json.loads(path.read_text()) if path.exists() else {}
            temporary_path.write_text(json.dumps(previous_scores | valid_scores | {"iteration": iteration}, indent=1))

    def on_test_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.on_validation_end(trainer, module)
