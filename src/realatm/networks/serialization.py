"""The model file: safetensors, with the architecture and a format version in its metadata. Loading it runs no code."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from realatm.atomic_write import atomic_write
from realatm.errors import InputError
from realatm.networks import ArchitectureConfig, CustomGeneratorConfig, GeneratorConfig, UNetConfig

MODEL_FORMAT_VERSION = 2  # version 1 has no `kind`, and always holds the paper's generator
ARCHITECTURE_CLASSES: dict[str, Callable[..., ArchitectureConfig]] = {
    config_class.kind: config_class for config_class in (GeneratorConfig, UNetConfig, CustomGeneratorConfig)
}


def save_model(
    path: Path, architecture: ArchitectureConfig, networks: torch.nn.Module, recipe: dict[str, Any] | None = None
) -> None:
    """Write a model file to ``path`` atomically.

    Args:
        networks: A container with a ``generator`` submodule, and any other networks that warm-start later training.
        recipe: The training settings, by config group.
    """
    tensors = {key: value.detach().cpu().contiguous().clone() for key, value in networks.state_dict().items()}
    header = {
        "format": MODEL_FORMAT_VERSION,
        "kind": architecture.kind,
        "architecture": asdict(architecture),
        "recipe": recipe,
    }
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(save(tensors, {"realatm": json.dumps(header)}))


@contextmanager
def _open_model_file(path: Path) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yield the JSON header and the open safetensors file of the model at ``path``.

    The header's keys are ``format``, ``kind``, ``architecture`` and ``recipe``. Parsing errors, including those raised
    in the ``with`` block, become ``InputError``.
    """
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["realatm"])
            if (version := header["format"]) > MODEL_FORMAT_VERSION:
                raise InputError(f"{path} has format {version}, newer than {MODEL_FORMAT_VERSION}; upgrade realatm")
            yield header, file
    except (SafetensorError, OSError, KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is not a realatm model; pass the model.safetensors of a training run") from error


def read_model(path: Path, prefix: str = "") -> tuple[ArchitectureConfig, dict[str, torch.Tensor]]:
    """Return the architecture, and the state dict entries whose keys start with ``prefix``, without that prefix."""
    with _open_model_file(path) as (header, file):
        config_fields = _convert_lists_to_tuples(header["architecture"])
        architecture = ARCHITECTURE_CLASSES[header["kind"] if header["format"] > 1 else "paper"](**config_fields)
        keys = [key for key in list(file.keys()) if key.startswith(prefix)]
        return architecture, {key.removeprefix(prefix): file.get_tensor(key) for key in keys}


def read_recipe(path: Path) -> dict[str, dict[str, Any]] | None:
    """Return the model's training settings by config group, or ``None`` if the file does not store them."""
    with _open_model_file(path) as (header, _):
        recipe = header.get("recipe") or {}
        return {group: _convert_lists_to_tuples(settings) for group, settings in recipe.items()} or None


def _convert_lists_to_tuples(values: dict[str, Any]) -> dict[str, Any]:
    """Return ``values`` with each top-level list as a tuple, since JSON stores a config's tuples as lists."""
    return {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}
