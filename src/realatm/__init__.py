"""Removes atmospheric turbulence from images and video.

Frames are float RGB ``(B, 3, H, W)`` in [0, 1] everywhere except in ``media``. As in the paper, ``x`` is clean,
``y`` is degraded, ``x_hat`` is restored and ``c`` is the latent code of the degradation.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from realatm.errors import InputError

if TYPE_CHECKING:
    from realatm.optics.simulator import Simulator
    from realatm.restoration.restorer import Restorer

# ONNX Runtime uploads telemetry unless this is set before it initializes (see its Privacy.md). It is set here because
# dependencies import ONNX Runtime too.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__all__ = ["InputError", "Restorer", "Simulator"]
_LAZY_EXPORTS = {"Restorer": "realatm.restoration.restorer", "Simulator": "realatm.optics.simulator"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_EXPORTS[name]), name)  # imported lazily, so that --help does not import torch
