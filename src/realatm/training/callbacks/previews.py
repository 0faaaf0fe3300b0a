"""Renders labeled preview images of a validation batch, and writes them to the run directory and the loggers."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from PIL import Image, ImageDraw
from torch import Tensor

from realatm.atomic_write import atomic_write
from realatm.data.crops import Batch
from realatm.media.frame import Frame, from_float
from realatm.media.image.formats import write_image
from realatm.networks import BaseGenerator
from realatm.tensors import as_array

MAX_PREVIEW_SAMPLES = 8
LABEL_FONT_SIZE, LABEL_HEIGHT, MIN_PREVIEW_WIDTH = 14, 20, 160  # pixels; the width fits the longest label
type Panel = dict[str, Tensor]
"""Images ``(B, C, H, W)`` in [0, 1] by row label. Their first three channels are RGB."""


def build_panels(generator: BaseGenerator, batch: Batch) -> dict[str, Panel]:
    """Return the panel ``simulated`` of ``batch``, and the panel ``real`` if ``batch`` has real frames."""
    panels = {
        "simulated": {"degraded input": batch["y"], "restored": generator(batch["y"]), "ground truth": batch["x"]}
    }
    if "real" in batch:
        panels["real"] = {"real input": batch["real"], "real, restored": generator(batch["real"])}
    if "target" in batch:
        panels["real"]["target * confidence"] = batch["target"] * batch["confidence"]
    return panels


def render_panel(panel: Panel) -> np.ndarray:
    """Return an ``(H, W, 3)`` uint8 image with one row of samples for each entry of ``panel``, below its label."""
    rows = []
    for label, images in panel.items():
        samples = torch.cat(list(images[:MAX_PREVIEW_SAMPLES, :3]), 2).nan_to_num()
        row = Image.new("RGB", (max(samples.shape[2], MIN_PREVIEW_WIDTH), LABEL_HEIGHT + samples.shape[1]))
        ImageDraw.Draw(row).text((2, LABEL_HEIGHT // 2), label, "white", anchor="lm", font_size=LABEL_FONT_SIZE)
        row.paste(Image.fromarray(from_float(as_array(samples[None]))), (0, LABEL_HEIGHT))
        rows.append(np.asarray(row))
    return np.concatenate(rows)


def write_previews(panels: dict[str, Panel], run_directory: Path, loggers: Iterable[Logger], iteration: int) -> None:
    """Write all ``panels`` as one image to ``previews/`` and TensorBoard, and each as ``panels/NAME`` to W&B."""
    images = {name: render_panel(panel) for name, panel in panels.items()}
    preview = np.concatenate(list(images.values()))
    path = run_directory / "previews" / f"{iteration:07}.png"
    with atomic_write(path) as temporary_path:
        write_image(temporary_path, Frame(preview))
    for logger in loggers:
        if isinstance(logger, WandbLogger):
            logger.log_image("preview", [str(path)], iteration)  # the key that saved workspaces refer to
            for name, pixels in images.items():
                caption = f"Iteration {iteration}: {'; '.join(panels[name])}"
                logger.log_image(f"panels/{name}", [Image.fromarray(pixels)], iteration, caption=[caption])
        elif isinstance(logger, TensorBoardLogger):
            logger.experiment.add_image("preview", preview, iteration, dataformats="HWC")
