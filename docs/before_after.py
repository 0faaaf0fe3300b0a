"""Generates the README's animation: a simulated clip of a held-out CC0 photograph, beside its restoration."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from realatm import Restorer
from realatm.data.sample import load_photograph
from realatm.media.frame import from_float, to_float
from realatm.optics.simulator import Simulator
from realatm.tensors import as_array, as_batch

ANIMATION_FRAME_COUNT = 16

x = as_batch(to_float(load_photograph("coffee")[30:350, 90:510]))
degraded_frames = Simulator((1.8, 1.8), correlation=(0.3, 0.3)).stream([x] * 40, torch.Generator().manual_seed(0))
raw = [from_float(as_array(degraded.y)) for degraded in degraded_frames]
restored = Restorer.load("video").stream(raw, live=False)
first, *rest = [Image.fromarray(np.hstack(pair)) for pair in zip(raw, restored, strict=True)][-ANIMATION_FRAME_COUNT:]
first.save(Path(__file__).with_suffix(".webp"), save_all=True, append_images=rest, duration=60, loop=0, quality=70)
