"""Builds the parts that a user's own class can replace. docs/networks.md states the contract of each."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning import Callback
from omegaconf import DictConfig, OmegaConf
from torch import nn
from torch.optim import Optimizer

from realatm.errors import InputError
from realatm.networks import BaseGenerator, CustomGeneratorConfig, GeneratorConfig, UNetConfig
from realatm.networks.custom import import_class
from realatm.networks.discriminator import CustomDiscriminatorPair, DiscriminatorPair
from realatm.training.averaging import AverageFinalizer
from realatm.training.config_errors import validate_arguments
from realatm.training.config_files import read_group_choices
from realatm.training.extra_losses import ExtraLosses
from realatm.training.losses import BUILTIN_TERM_NAMES
from realatm.training.optimizer import Optimization, OptimizerFactory

BUILTIN_GENERATOR_CONFIGS = (GeneratorConfig, UNetConfig)
WEIGHT_KEYS = {"teacher": "weight", "student": "student_weight"}
"""The key of each domain's weight in an entry of ``extra_losses``."""


def normalize_part_overrides(overrides: list[str]) -> list[str]:
    """Return the command-line ``overrides`` with ``GROUP=own`` added for each network whose ``_target_`` they set.

    Otherwise the built-in network's sizes would be merged into the arguments of the custom class.

    Raises:
        InputError: The overrides select the optimizer in two ways.
    """
    overrides = list(overrides)
    for group in ("generator", "discriminator"):
        keys = [override.partition("=")[0].lstrip("+") for override in overrides]
        if f"{group}._target_" in keys and group not in keys:
            overrides.insert(keys.index(f"{group}._target_"), f"{group}=own")
    if "schedule.orthogonal" in keys and {"optimizer", "optimizer._target_"} & set(keys):
        raise InputError("schedule.orthogonal and optimizer both select the optimizer; remove schedule.orthogonal")
    return overrides


def _resolve_target(node: DictConfig, base_class: type = object) -> tuple[Any, dict[str, Any]]:
    """Return the ``_target_`` class of ``node``, which must subclass ``base_class``, and the other keys of ``node``."""
    arguments: Any = OmegaConf.to_container(node, resolve=True)
    if not isinstance(class_path := arguments.pop("_target_", None), str) or class_path == "???":
        raise InputError(f"{node._get_full_key(None)}._target_ is not set; set it to the MODULE.CLASS to use")
    return import_class(class_path, base_class), arguments


def call_constructor(section: str, target_class: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Return ``target_class(**arguments)``, or raise ``InputError`` for a missing or unknown key of ``section``."""
    validate_arguments(section, arguments, target_class)
    try:
        inspect.signature(target_class).bind(**arguments)
    except TypeError as error:
        raise InputError(f"{section} is {error}; add it as +{section}.NAME=VALUE") from error
    return target_class(**arguments)


def instantiate_config(node: DictConfig) -> Any:
    """Return an instance of the ``_target_`` class of ``node``, with list values converted to tuples.

    Hydra's ``instantiate`` is not used because it wraps the constructor's ``InputError`` in its own exception.
    """
    target_class, arguments = _resolve_target(node)
    arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in arguments.items()}
    return call_constructor(node._get_full_key(None), target_class, arguments)


def _drop_builtin_settings(group: str, arguments: dict[str, Any], target_class: type) -> dict[str, Any]:
    """Return ``arguments`` without the values that Hydra merged in from a built-in file of the config ``group``.

    Hydra does not record a value's origin. A file counts as merged if ``arguments`` has all of its keys and most of its
    values. Overridden values are retained, and so are the keys that ``target_class`` declares as parameters.
    """
    candidates = [arguments]
    for choice in read_group_choices(group):
        keys = choice.keys() - {"_target_", "temporal"}
        equal_keys = {key for key in keys if arguments.get(key) == choice[key]}
        if keys <= arguments.keys() and 2 * len(equal_keys) > len(keys):
            dropped_keys = equal_keys - inspect.signature(target_class).parameters.keys()
            candidates.append({key: value for key, value in arguments.items() if key not in dropped_keys})
    return min(candidates, key=len)


def build_generator(node: DictConfig) -> BaseGenerator:
    """Return the built-in generator or the custom network that the ``generator`` config ``node`` specifies."""
    network_class, arguments = _resolve_target(node)
    if network_class in BUILTIN_GENERATOR_CONFIGS:
        return instantiate_config(node).build_generator()
    temporal = bool(arguments.pop("temporal", False))
    arguments = _drop_builtin_settings("generator", arguments, network_class)
    return CustomGeneratorConfig(node._target_, arguments, temporal).build_generator(node._target_)


def build_discriminators(node: DictConfig) -> DiscriminatorPair | CustomDiscriminatorPair:
    """Return the built-in pair, or one instance of the custom class for each domain, from the config ``node``."""
    network_class, arguments = _resolve_target(node, nn.Module)
    if issubclass(network_class, DiscriminatorPair):
        return instantiate_config(node)
    arguments = _drop_builtin_settings("discriminator", arguments, network_class)
    return CustomDiscriminatorPair(partial(call_constructor, "discriminator", network_class, arguments))


def build_optimization(config: DictConfig) -> Optimization:
    """Return the ``optimizer``, ``discriminator_optimizer`` and ``gradient_clip`` of the migrated ``config``."""
    factories = []
    for section in ("optimizer", "discriminator_optimizer"):
        optimizer_class, arguments = _resolve_target(config[section], Optimizer)
        if "lr" in arguments:
            raise InputError(f"{section}.lr is set by the schedule; use schedule.rate and discriminator_factor")
        try:  # a trial instance reports invalid arguments before the run starts
            call_constructor(section, partial(optimizer_class, [nn.Parameter(torch.zeros(2, 2))], lr=1.0), arguments)
        except InputError:
            raise
        except (TypeError, ValueError) as error:
            raise InputError(f"{optimizer_class.__name__} rejected {section} settings {arguments}: {error}") from error
        factories.append(OptimizerFactory(optimizer_class, arguments))
    return Optimization(factories[0], factories[1], config.gradient_clip)


def _get_named_entries(config: DictConfig, section: str) -> dict[str, DictConfig]:
    """Return the non-null entries of the config ``section`` by name, or raise ``InputError`` for a non-mapping."""
    entries = config[section] or {}
    if entries and not (isinstance(entries, DictConfig) and all(map(_is_mapping_or_null, entries.values()))):
        raise InputError(f"{section} is {entries}; add each entry as +{section}.NAME._target_=MODULE.CLASS")
    return {str(name): node for name, node in entries.items() if node is not None}


def _is_mapping_or_null(node: object) -> bool:
    return node is None or isinstance(node, DictConfig)


def build_extra_losses(config: DictConfig) -> ExtraLosses:
    """Return the terms of ``config.extra_losses``."""
    criteria, term_weights = {}, {}
    for name, node in _get_named_entries(config, "extra_losses").items():
        section = f"extra_losses.{name}"
        if name in BUILTIN_TERM_NAMES:
            raise InputError(f"{section} has the name of a built-in term; choose another name")
        criterion_class, arguments = _resolve_target(node, nn.Module)
        if not arguments.keys() & WEIGHT_KEYS.values():
            raise InputError(f"{section} has no weight; add +{section}.weight= or +{section}.student_weight=")
        for domain, key in WEIGHT_KEYS.items():
            weight = term_weights[f"{domain}/{name}"] = arguments.pop(key, 0.0)
            if not (isinstance(weight, int | float) and weight >= 0):
                raise InputError(f"{section}.{key} is {weight!r}; it must be a number of at least 0")
        criteria[name] = call_constructor(section, criterion_class, arguments)
    return ExtraLosses(criteria, term_weights)


def build_callbacks(config: DictConfig) -> list[Callback]:
    """Return the callbacks of ``config.callbacks``, which must precede the callback that saves the model."""
    entries = _get_named_entries(config, "callbacks").items()
    callbacks = [call_constructor(f"callbacks.{name}", *_resolve_target(node, Callback)) for name, node in entries]
    return [*callbacks, AverageFinalizer()]
