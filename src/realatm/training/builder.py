"""Builds the LightningModule, the data module and the trainer of a run from its Hydra config."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from hydra.utils import get_class, instantiate
from lightning import Callback, Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from omegaconf import DictConfig, OmegaConf

from realatm.data.module import TurbulenceDataModule
from realatm.devices import get_cuda_driver_error
from realatm.errors import InputError
from realatm.networks import CustomGeneratorConfig
from realatm.networks.discriminator import DiscriminatorPair
from realatm.training.cluster import get_cluster_options
from realatm.training.config_errors import validate_arguments
from realatm.training.initialization import load_initial_weights
from realatm.training.losses import Networks
from realatm.training.migrations import migrate_config
from realatm.training.module import RealATM
from realatm.training.parts import (
    build_discriminators,
    build_extra_losses,
    build_generator,
    build_optimization,
    call_constructor,
    instantiate_config,
)
from realatm.training.recipe import Recipe

RESERVED_OPTION_REMEDIES = {
    "logger": "choose one with logger=, such as logger=tensorboard",
    "max_epochs": "use schedule.epochs",
    "default_root_dir": "use out=",
    "callbacks": "use callbacks=ema or +callbacks.NAME._target_=MODULE.CLASS",
    "gradient_clip_val": "use gradient_clip=",
    "gradient_clip_algorithm": "use gradient_clip=, which clips the norm",
    "accumulate_grad_batches": "raise data.batch instead",
}
"""The remedy to print when the config sets a ``Trainer`` argument that :func:`build_trainer` reserves."""


def _has_custom_code(config: DictConfig, networks: Networks) -> bool:
    """Return whether a training step may run a user's code, which a CUDA graph could fail to capture or would skip."""
    return (
        networks.generator.architecture.kind == CustomGeneratorConfig.kind
        or type(networks.discriminators) is not DiscriminatorPair
        or bool(config.extra_losses)
        or any(name != "ema" for name in config.callbacks or {})
    )


def build_run(config: DictConfig) -> tuple[RealATM, TurbulenceDataModule]:
    """Return the LightningModule and the data module for ``config``, with weights seeded or loaded from ``init``.

    Raises:
        InputError: A setting or a data directory is invalid.
    """
    config = migrate_config(config)
    torch.manual_seed(config.seed)
    data_settings, schedule = instantiate_config(config.data), instantiate_config(config.schedule)
    generator = build_generator(config.generator)
    simulator, camera = instantiate_config(config.turbulence), instantiate_config(config.camera)
    if data_settings.crop % generator.multiple:
        raise InputError(f"data.crop is {data_settings.crop}; this generator needs a multiple of {generator.multiple}")
    clip_factory = None
    if generator.temporal:
        from realatm.data.synthesis.fused_clips import FusedClipFactory

        if "clips" not in config:
            raise InputError("the generator is temporal, but the config has no clips section; add experiment=video")
        create_clip_factory = partial(FusedClipFactory, simulator, camera)
        clip_factory = call_constructor("clips", create_clip_factory, dict(config.clips))
    elif "clips" in config:
        raise InputError("clips is set, but only a temporal generator uses it; add experiment=video, or '~clips'")
    networks = Networks(generator, instantiate_config(config.reproducer), build_discriminators(config.discriminator))
    target_blur_fraction = clip_factory.restraint if clip_factory else 0.0
    recipe = Recipe(instantiate_config(config.loss), simulator, camera, schedule, target_blur_fraction)
    distillation = replace(instantiate_config(config.distillation), temporal=generator.temporal)
    data_module = TurbulenceDataModule(
        data_settings,
        config.student,
        schedule.iterations,
        config.seed,
        clip_factory,
        None,
        distillation if recipe.loss.distillation else None,
    )
    if config.init is not None:
        load_initial_weights(networks, str(config.init))
    perceptual = instantiate_config(config.perceptual)
    optimization, extra_losses = build_optimization(config), build_extra_losses(config)
    use_cuda_graphs = config.graphs and optimization.is_capturable and not _has_custom_code(config, networks)
    module = RealATM(
        networks, perceptual, recipe, optimization, extra_losses, config.student, config.seed, use_cuda_graphs
    )
    return module, data_module


def build_trainer(config: DictConfig, output_directory: Path, callbacks: list[Callback]) -> Trainer:
    """Return a ``Trainer`` for ``config.trainer`` with ``callbacks``, rooted at ``output_directory``, without loggers.

    Raises:
        InputError: An option is unknown or reserved, or this machine does not support it.
    """
    reserved_options = {
        "max_epochs": config.schedule.epochs,
        "logger": False,  # the caller attaches the loggers, which need the run's id and starting iteration
        "callbacks": callbacks,
        "default_root_dir": output_directory,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "use_distributed_sampler": False,
        "num_sanity_val_steps": 0,
        "inference_mode": False,  # validation computes gradient norms
        # Lightning does not support these three under manual optimization.
        "gradient_clip_val": None,
        "gradient_clip_algorithm": None,
        "accumulate_grad_batches": 1,
    }
    options: Any = OmegaConf.to_container(config.trainer, resolve=True)
    validate_arguments("trainer", options.keys() - {"_target_"}, get_class(options["_target_"]))
    for name in options.keys() & reserved_options.keys():
        raise InputError(f"trainer.{name} is set by realatm; {RESERVED_OPTION_REMEDIES.get(name, 'remove it')}")
    if options.get("accelerator", "auto") in ("auto", "cuda", "gpu") and (driver_error := get_cuda_driver_error()):
        raise InputError(f"{driver_error}; or add trainer.accelerator=cpu")
    try:
        return instantiate(config.trainer, _partial_=True)(**reserved_options, **get_cluster_options(options))
    except MisconfigurationException as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"{cause} Choose a trainer= that this machine supports") from error
