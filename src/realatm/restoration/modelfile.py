"""Finds a model by name, run directory or path, and loads its generator."""

from pathlib import Path

import torch

from realatm.errors import InputError
from realatm.networks import BaseGenerator, CustomGeneratorConfig, NetworkClass
from realatm.networks.serialization import read_model
from realatm.run_format import read_run_record

SHIPPED = Path(__file__).parent / "weights"  # the directory of the shipped models; a public name
SHIPPED_MODEL_NAMES = ("synatm", "realatm", "video")


def locate_model(name_or_file: str | Path) -> Path:
    """Return the path of the model file that ``name_or_file`` specifies, whether or not the file exists.

    ``name_or_file`` is a shipped model's name, a run directory or a file path.
    """
    if name_or_file in SHIPPED_MODEL_NAMES:
        return SHIPPED / f"{name_or_file}.safetensors"
    path = Path(name_or_file).expanduser()
    if not path.is_dir():
        return path
    read_run_record(path)  # rejects a newer run format
    return path / "model.safetensors"


def find_model_file(name_or_file: str | Path) -> Path:
    """Return the model file for ``name_or_file``: a shipped model's name, a run directory or a file path.

    Raise ``InputError`` if that file does not exist.
    """
    path = locate_model(name_or_file)
    if not path.is_file():
        names = ", ".join(SHIPPED_MODEL_NAMES)
        raise InputError(f"there is no model file {path}; pass a model file, a run directory, or one of {names}")
    return path


def load_generator(name_or_file: str | Path, network: NetworkClass | None = None) -> BaseGenerator:
    """Return the generator of the model ``name_or_file``, frozen and in eval mode.

    Args:
        name_or_file: A shipped model's name, a run directory or a model file.
        network: The class of a custom generator, or its dotted name.
    """
    architecture, weights = read_model(find_model_file(name_or_file), "generator.")
    with torch.random.fork_rng(devices=[]):  # loading a model must not advance the caller's RNG state
        generator = (
            architecture.build_generator(network)
            if isinstance(architecture, CustomGeneratorConfig)
            else architecture.build_generator()
        )
    try:
        generator.load_state_dict(weights)
    except RuntimeError as error:
        explanation = "the architecture in its header; copy the file again"
        if isinstance(architecture, CustomGeneratorConfig):
            explanation = f"the --network class; they were trained with {architecture.name!r}"
        raise InputError(f"the weights in {name_or_file} do not match {explanation}") from error
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise InputError(f"{name_or_file} has weights that are not finite (NaN or infinite); pass another model")
    return generator.eval().requires_grad_(False)
