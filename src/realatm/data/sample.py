"""The sample dataset: scikit-image's public-domain photographs, and degraded copies that simulate the real domain."""

from pathlib import Path

import numpy as np
import skimage.data
import torch

from realatm.atomic_write import atomic_write
from realatm.errors import InputError
from realatm.media.frame import Frame, from_float, to_float
from realatm.media.image.formats import read_image, write_image
from realatm.optics.camera import Camera
from realatm.optics.simulator import Simulator
from realatm.runtime import get_cache_directory
from realatm.tensors import as_array, as_batch

PHOTOGRAPHS = ("astronaut", "brick", "camera", "chelsea", "coins", "grass", "gravel", "rocket", "text")
"""Names in ``skimage.data`` of the sample dataset's images."""
HELD_OUT_PHOTOGRAPH = "coffee"
"""An image that is not in the sample dataset, for benchmarks."""
REAL_DOMAIN_CAMERA = Camera(blur=(0.5, 1.0), noise=(1.0, 3.0), compressed=1.0, quality=(70.0, 90.0))
"""The camera that degrades the sample dataset's ``real/`` images."""


def load_photograph(name: str) -> np.ndarray:
    """Return the image ``name`` of ``skimage.data`` as ``(H, W, C)`` uint8."""
    return np.atleast_3d(getattr(skimage.data, name)())


def _is_readable_image(path: Path) -> bool:
    """Return whether ``path`` exists and decodes as an image."""
    try:
        read_image(path)
    except InputError, OSError:
        return False
    return True


def get_sample_directory() -> Path:
    """Return the sample dataset's directory, with ``clean/`` and ``real/``, after writing missing or corrupt images."""
    directory = get_cache_directory() / "sample"
    for seed, name in enumerate(PHOTOGRAPHS):
        paths = [directory / domain / f"{name}.png" for domain in ("clean", "real")]
        if all(map(_is_readable_image, paths)):
            continue
        clean_pixels = load_photograph(name)
        x = as_batch(to_float(clean_pixels))
        turbulent_image = Simulator((1.5, 2.5))(x, torch.Generator().manual_seed(seed)).y
        y = REAL_DOMAIN_CAMERA.apply_sensor_model(turbulent_image, seed)
        for path, pixels in zip(paths, (clean_pixels, from_float(as_array(y))), strict=True):
            with atomic_write(path) as temporary_path:
                write_image(temporary_path, Frame(pixels))
    return directory


photograph = load_photograph  # public alias
sample_folder = get_sample_directory  # public alias
