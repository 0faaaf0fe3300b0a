"""One-line error messages for invalid config overrides, with a suggestion for each unknown name."""

import inspect
import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from typing import Any

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from lightning.pytorch.loggers import WandbLogger
from omegaconf import DictConfig, OmegaConf

from realatm.errors import InputError
from realatm.runtime import flatten_config
from realatm.training.config_files import collect_setting_names

CONSTRUCTOR_SECTIONS = (
    *("generator", "discriminator", "reproducer", "perceptual", "loss", "extra_losses", "schedule", "optimizer"),
    *("discriminator_optimizer", "data", "clips", "distillation", "turbulence", "camera", "trainer", "callbacks"),
)
"""The config sections whose keys are checked against the signature of the class that receives them."""


def find_closest_name(name: str, candidates: Iterable[str]) -> str:
    """Return the candidate most similar to ``name``, comparing full dotted names first and then their last components.

    Example:
        >>> find_closest_name("batch", ["data.batch", "data.crop"])
        'data.batch'
    """
    names = sorted(set(candidates))
    names_by_suffix = {candidate.rpartition(".")[2]: candidate for candidate in names}
    if matches := get_close_matches(name, names, 1, cutoff=0.8):
        return matches[0]
    if matches := get_close_matches(name.rpartition(".")[2], names_by_suffix, 1):
        return names_by_suffix[matches[0]]
    return get_close_matches(name, names, 1, cutoff=0)[0]


def validate_arguments(group: str, argument_names: Iterable[str], target: Callable[..., object]) -> None:
    """Raise ``InputError`` if ``target``, the class of the config ``group``, lacks one of ``argument_names``.

    Hydra does not check the keys that a ``+`` override adds.
    """
    parameters = inspect.signature(target).parameters
    accepts_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for name in argument_names:
        if name not in parameters and not accepts_any_keyword:
            if not parameters:
                raise InputError(f"unknown setting {group}.{name}; the class of {group} takes no arguments")
            suggestion = find_closest_name(name, parameters)
            raise InputError(f"unknown setting {group}.{name}; did you mean {group}.{suggestion}?")


def validate_setting_names(config: DictConfig) -> None:
    """Raise ``InputError`` for a key of ``config`` that no config file defines and no constructor receives."""
    known_names = collect_setting_names()
    settings: Any = OmegaConf.to_container(config)
    for name in flatten_config(settings):
        is_argument = name.partition(".")[0] in CONSTRUCTOR_SECTIONS
        if is_argument or name in known_names or _is_wandb_option(name):
            continue
        raise InputError(f"unknown setting {name}; did you mean {find_closest_name(name, known_names)}?")


def _is_wandb_option(name: str) -> bool:
    """Return whether the dotted ``name`` is an argument of ``WandbLogger`` or ``wandb.init`` under ``logger.wandb``."""
    if not name.startswith("logger.wandb."):
        return False
    import wandb

    return any(name.split(".")[2] in inspect.signature(target).parameters for target in (WandbLogger, wandb.init))


def format_hydra_error(error: HydraException) -> str:
    """Return Hydra's command-line ``error`` as one line, with a suggestion from the config files."""
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, choice = error.missing_cfg_file.rpartition("/")
        if choice.startswith("submitit") and not any(option.startswith("submitit") for option in error.options):
            return f"{group}={choice} needs Hydra's submitit launcher; install realatm with its [slurm] extra"
        suggestion, choices = find_closest_name(choice, error.options), ", ".join(error.options)
        return f"unknown choice {group}={choice}; did you mean {suggestion}? The choices are {choices}"
    if isinstance(error, OverrideParseException):
        remedy = "write NAME=VALUE, with inner quotes around a value with = or accents, as in 'out=\"a=b\"'"
        return f"cannot parse override {error.override!r}; {remedy}"
    match = re.match(r"Could not override '([^']+)'", str(error))
    if not match or match[1].startswith("hydra"):
        return " ".join(str(error).split())
    name, setting_names = match[1], collect_setting_names()
    if name.startswith("trainer.logger"):
        return f"{name} is set by realatm; choose a logger with logger=, such as logger=tensorboard"
    if name in setting_names:
        return f"{name} exists only in another experiment or config choice; --cfg job lists this run's settings"
    suggestion = find_closest_name(name, setting_names)
    return f"unknown setting {name}; did you mean {suggestion}? To pass a new argument to a class, write +{name}="
