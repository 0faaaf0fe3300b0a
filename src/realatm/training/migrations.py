"""Converts the settings of earlier releases to the current class paths and keys.

Run directories, users' own config files and overrides, and model files' recipes all pass through ``MIGRATIONS``.
Only run directories record a format version, so every migration must leave migrated settings unchanged.
"""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf

from realatm.errors import InputError
from realatm.run_format import read_run_record

type Settings = dict[str, Any]
ADAM_PATH, ORTHOGONAL_ADAM_PATH = "torch.optim.Adam", "realatm.training.optimizer.OrthogonalAdam"


def _find_parent(settings: Settings, dotted_key: str) -> tuple[Settings, str]:
    """Return the parent group of ``dotted_key`` (a detached empty dict if absent), and the key's last component."""
    *group_names, name = dotted_key.split(".")
    for group_name in group_names:
        child = settings.get(group_name)
        settings = child if isinstance(child, dict) else {}
    return settings, name


def _iterate_groups(settings: Settings) -> Iterator[Settings]:
    """Yield ``settings`` and every dict nested in it."""
    yield settings
    for value in settings.values():
        if isinstance(value, dict):
            yield from _iterate_groups(value)


@dataclass(frozen=True)
class MoveTarget:
    """A migration that replaces the ``_target_`` class path ``old_path`` with ``new_path``."""

    old_path: str
    new_path: str

    def update_settings(self, settings: Settings) -> None:
        for group in _iterate_groups(settings):
            if group.get("_target_") == self.old_path:
                group["_target_"] = self.new_path


@dataclass(frozen=True)
class RenameKey:
    """A migration that renames the dotted ``key`` to ``new_name`` in its group. The old key wins if both exist."""

    key: str
    new_name: str

    def update_settings(self, settings: Settings) -> None:
        group, name = _find_parent(settings, self.key)
        if name in group:
            group[self.new_name] = group.pop(name)


@dataclass(frozen=True)
class AddKey:
    """A migration that adds the dotted ``key`` with ``default``, the value that preserves the earlier behavior.

    Settings that lack the key's group are left unchanged. With ``replace_null``, a null counts as absent.
    """

    key: str
    default: Any
    replace_null: bool = False

    def update_settings(self, settings: Settings) -> None:
        group, name = _find_parent(settings, self.key)
        if name not in group or (self.replace_null and group[name] is None):
            group[name] = deepcopy(self.default)


class DeriveOptimizer:
    """A migration that fills an unset ``optimizer._target_`` from ``schedule.orthogonal``, then makes the two agree."""

    def update_settings(self, settings: Settings) -> None:
        schedule, optimizer = settings.get("schedule", {}), settings.setdefault("optimizer", {})
        if not isinstance(optimizer, dict):
            raise InputError(f"optimizer is {optimizer!r}; choose an optimizer=, or set optimizer._target_")
        if optimizer.get("_target_") is None:
            optimizer["_target_"] = ORTHOGONAL_ADAM_PATH if schedule.get("orthogonal") else ADAM_PATH
        if "orthogonal" in schedule:
            schedule["orthogonal"] = optimizer["_target_"] == ORTHOGONAL_ADAM_PATH


MIGRATIONS: dict[int, list[MoveTarget | RenameKey | AddKey | DeriveOptimizer]] = {
    2: [
        MoveTarget("realatm.networks.generator.Architecture", "realatm.networks.generator.GeneratorConfig"),
        MoveTarget("realatm.networks.pyramid.Levels", "realatm.networks.unet.UNetConfig"),
        MoveTarget("realatm.networks.reproducer.Reproducer", "realatm.networks.reproduce_net.ReproduceNet"),
        MoveTarget("realatm.training.perceptual.Perceptual", "realatm.training.perceptual.PerceptualLoss"),
        MoveTarget("realatm.training.schedule.Cosine", "realatm.training.schedule.CosineSchedule"),
        AddKey("init_share", 0.0, replace_null=True),
        AddKey("data.drawn", 0.0, replace_null=True),
        AddKey("loss.identity", 0.0, replace_null=True),
        AddKey("loss.distillation", 0.0, replace_null=True),
        AddKey("schedule.discriminator_factor", 1.0, replace_null=True),
        AddKey("reproducer.informed", False, replace_null=True),
        AddKey("clips.batch", 4, replace_null=True),
        AddKey("clips.device", "cpu", replace_null=True),
        AddKey("clips.compressed", 0.0, replace_null=True),
        AddKey("clips.restraint", 0.0, replace_null=True),
        AddKey("clips.reuse", 0, replace_null=True),
        AddKey("validation", {"frames": 16, "size": 384, "brisque": None}),
        AddKey("gradient_clip", None),
        AddKey("extra_losses", {}),
        AddKey("callbacks", {}),
        AddKey("discriminator_optimizer", {"_target_": ADAM_PATH}),
        DeriveOptimizer(),
    ],
}
"""The changes that each run format introduced, in order. A release that adds one also increments ``RUN_FORMAT``."""


def migrate_settings(settings: Settings, source_format: int = 1) -> Settings:
    """Return a copy of the nested ``settings`` with the migrations of every format after ``source_format`` applied."""
    migrated = deepcopy(settings)
    for run_format, migrations in MIGRATIONS.items():
        if run_format > source_format:
            for migration in migrations:
                migration.update_settings(migrated)
    return migrated


def migrate_config(config: DictConfig) -> DictConfig:
    """Return a composed Hydra ``config``, resolved and migrated."""
    settings: Any = OmegaConf.to_container(config, resolve=True)
    return OmegaConf.create(migrate_settings(settings))


def read_run_settings(run_directory: Path) -> Settings:
    """Return the migrated contents of a run directory's ``config.yaml``."""
    source_format, path = read_run_record(run_directory)["format"], run_directory / "config.yaml"
    try:
        settings = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError:
        settings = None
    if not isinstance(settings, dict):
        raise InputError(f"{path} is not a YAML mapping; restore it, or start from the run's model with init=")
    return migrate_settings(settings, source_format)
