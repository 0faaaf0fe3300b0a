"""Prevents pyiqa from executing downloaded code. By default it unpickles its weights with ``weights_only=False``."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn
from unittest.mock import patch

from realatm.errors import InputError

REMOTE_CODE_MESSAGE = "the metric's model requires remote code, which realatm does not execute"
# The functions through which pyiqa imports code from GitHub and from Hugging Face
REMOTE_CODE_LOADERS = ("torch.hub.load", "transformers.dynamic_module_utils.get_cached_module_file")


def _reject_remote_code(*_: object, **__: object) -> NoReturn:
    """Raise ``InputError``, as the replacement for a PyTorch or Transformers function that executes downloaded code."""
    raise InputError(REMOTE_CODE_MESSAGE)


@contextmanager
def force_weights_only() -> Iterator[None]:
    """Force ``weights_only=True`` in ``torch.load``, and disable TorchScript and remote code, within the block."""
    github_patch, hugging_face_patch = (patch(name, _reject_remote_code) for name in REMOTE_CODE_LOADERS)
    # PyTorch has removed this function, but some metrics still call it.
    torchscript_patch = patch("torch.jit.load", _reject_remote_code, create=True)
    with torchscript_patch, github_patch, hugging_face_patch, patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"):
        os.environ.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", None)
        yield
