"""The package's Hydra config files, which define the known settings."""

from pathlib import Path
from typing import Any

import yaml

from realatm.runtime import flatten_config

PACKAGE_DIRECTORY = Path(__file__).parents[1]
CONFIG_DIRECTORY = (
    PACKAGE_DIRECTORY / "conf" if (PACKAGE_DIRECTORY / "conf").is_dir() else PACKAGE_DIRECTORY.parents[1] / "conf"
)
"""The Hydra configs: inside the package in a wheel, and at the repository root in a checkout."""


def read_group_choices(group: str) -> list[dict[str, Any]]:
    """Return the contents of each YAML file of the config ``group``."""
    return [yaml.safe_load(path.read_bytes()) for path in sorted(CONFIG_DIRECTORY.glob(f"{group}/*.yaml"))]


def collect_setting_names() -> set[str]:
    """Return the group names and the dotted keys of every config file."""
    names = {path.name for path in CONFIG_DIRECTORY.iterdir() if path.is_dir()}
    for path in CONFIG_DIRECTORY.rglob("*.yaml"):
        text = path.read_text("utf-8")
        is_global = path.parent == CONFIG_DIRECTORY or text.startswith("# @package _global_")
        settings = {key: value for key, value in yaml.safe_load(text).items() if key != "defaults"}
        names |= set(flatten_config(settings, "" if is_global else f"{path.parent.name}."))
    return names
