"""A run's output directory: the checks before it is resumed, and its provenance record in ``run.json``."""

import json
import pickle
import secrets
import shutil
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from realatm.atomic_write import atomic_write
from realatm.errors import InputError
from realatm.provenance import compute_sha256, get_software_versions
from realatm.restoration.modelfile import locate_model
from realatm.run_format import RUN_FORMAT, read_run_record
from realatm.runtime import flatten_config
from realatm.training.data_fingerprint import compute_data_fingerprint
from realatm.training.migrations import read_run_settings

KEYS_IGNORED_ON_RESUME = (
    *("out", "trainer", "logger", "checkpoint_every", "keep_every", "best_by", "validation", "graphs"),
    *("data.workers", "data.resident"),
)
"""The config keys and groups that may differ when a run is resumed."""
DATA_PATH_FIELDS = ("clean", "pairs", "real", "test")
"""The fields of the ``data`` config group whose paths may change on resume, if the fingerprints are equal."""


def _describe_changed_settings(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Return ``key=old value (now new value)`` for each changed setting that prevents resuming.

    ``old`` and ``new`` are the saved and the current settings, by dotted key. A missing key equals null.
    """
    ignored_keys = KEYS_IGNORED_ON_RESUME if new.get("loss.distillation") else (*KEYS_IGNORED_ON_RESUME, "distillation")
    compared_keys = (key for key in old | new if key not in ignored_keys and key.partition(".")[0] not in ignored_keys)
    return [
        f"{key}={json.dumps(old.get(key), ensure_ascii=False)} (now {json.dumps(new.get(key), ensure_ascii=False)})"
        for key in compared_keys
        if old.get(key) != new.get(key)
    ]


def _find_updatable_keys(old: dict[str, Any], new: dict[str, Any], fingerprinted_fields: Iterable[str]) -> list[str]:
    """Return the dotted keys that a resumed run takes from ``new``: data paths, and a larger ``schedule.epochs``.

    ``old`` and ``new`` are the saved and the current settings, by dotted key. Only the ``data`` fields in
    ``fingerprinted_fields`` are included, since the contents of the others cannot be compared.
    """
    keys = [f"data.{field}" for field in fingerprinted_fields if new.get(f"data.{field}") is not None]
    old_count, new_count = old.get("schedule.epochs"), new["schedule.epochs"]
    is_longer = isinstance(old_count, int) and isinstance(new_count, int) and new_count > old_count
    return [*keys, "schedule.epochs"] if is_longer else keys


def _read_checkpoint_iteration(path: Path) -> int:
    """Return the number of completed iterations that the checkpoint file ``path`` records."""
    try:
        return torch.load(path, "cpu", weights_only=True)["realatm"]["iteration"]
    except (pickle.UnpicklingError, RuntimeError, OSError, EOFError, KeyError, IndexError, TypeError) as error:
        raise InputError(f"{path} is not a realatm checkpoint; start from the model with init=") from error


class RunDirectory:
    """The output directory of a new or resumed run.

    The constructor writes nothing. It raises ``InputError`` if ``path`` contains a checkpoint that was trained with
    other ``settings`` or other data, or a model that the run would overwrite. A larger ``schedule.epochs`` extends the
    run, and a data path may change if its contents are the same.

    Attributes:
        checkpoint_path: The checkpoint to resume from, or ``None`` for a new run.
        iteration: The number of iterations that the checkpoint has completed.
        record: The contents of ``run.json``: ``id`` (the W&B run ID), ``starts``, ``format``, ``status``,
            ``init_sha256``, ``data_fingerprints``, ``best`` and ``sha256``.
        settings: The contents of ``config.yaml``: a new run's ``settings``, or a resumed run's migrated settings with
            the current ``schedule.epochs`` and data paths.
    """

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path, self.settings = path, settings
        self.checkpoint_path: Path | None = None
        self.iteration = 0
        self._saved_epoch_count = 0
        self.record: dict[str, Any] = {"id": secrets.token_hex(6), "starts": []}
        has_config, saved_record = (path / "config.yaml").exists(), read_run_record(path)
        if has_config:
            saved_settings = read_run_settings(path)
            saved_fingerprints = saved_record.get("data_fingerprints", {})
            old, new = flatten_config(saved_settings), flatten_config(settings)
            updates = {key: new[key] for key in _find_updatable_keys(old, new, saved_fingerprints)}
            changes = _describe_changed_settings(old | updates, new)
            if not changes:
                self.record |= saved_record
        if not (path / "last.ckpt").exists():
            if (path / "model.safetensors").exists() or ((path / "best.safetensors").exists() and not has_config):
                raise InputError(f"{path} contains a model but no last.ckpt to resume from; choose a new out=")
            return
        if not has_config:
            raise InputError(f"{path} has no config.yaml; start from its model with init= and a new out=")
        if changes:
            cause = f"{path} contains a run with {', '.join(changes)}"
            raise InputError(f"{cause}; repeat its settings to resume it, or start from it with init= and a new out=")
        for field, fingerprint in saved_fingerprints.items():
            if self._data_fingerprints.get(field) != fingerprint:
                raise InputError(
                    f"the files in data.{field}={settings['data'][field]} differ from those that {path} was trained "
                    "on; pass the original data to resume it, or start from it with init= and a new out="
                )
        self._saved_epoch_count = saved_settings["schedule"]["epochs"]
        for key, value in updates.items():
            group, name = key.split(".")
            saved_settings[group][name] = value
        self.checkpoint_path, self.settings = path / "last.ckpt", saved_settings
        self.iteration = _read_checkpoint_iteration(self.checkpoint_path)

    @cached_property
    def _data_fingerprints(self) -> dict[str, str]:
        """The fingerprint of each data path that is set, by its field in ``DATA_PATH_FIELDS``."""
        return {
            field: compute_data_fingerprint(Path(str(root)).expanduser())
            for field in DATA_PATH_FIELDS
            if (root := self.settings["data"].get(field)) is not None
        }

    def _archive_final_model(self) -> None:
        """Keep the model and the scores of a finished run in ``models/``, if this start extends that run."""
        schedule, epoch_count = self.settings["schedule"], self._saved_epoch_count
        is_extension = epoch_count < schedule["epochs"] and self.iteration == epoch_count * schedule["iterations"]
        if not (self.checkpoint_path and is_extension):
            return
        for name in ("model.safetensors", "scores.json"):
            if (source := self.path / name).exists():
                with atomic_write(self.path / "models" / f"final_{epoch_count:04}{source.suffix}") as temporary_path:
                    shutil.copyfile(source, temporary_path)
        (self.path / "scores.json").unlink(missing_ok=True)  # its test scores would mark the run as finished

    def record_start(self, device_description: str) -> None:
        """Write ``config.yaml`` in the current run format, and set the status in ``run.json`` to ``running``.

        The time, the iteration, the epoch count, ``device_description`` and the software versions are appended to its
        ``starts``.
        """
        self.record["data_fingerprints"] = self._data_fingerprints
        self._archive_final_model()
        with atomic_write(self.path / "config.yaml") as temporary_path:
            OmegaConf.save(self.settings, temporary_path)
        if self.checkpoint_path is None:
            init = self.settings["init"]
            self.record["init_sha256"] = None if init is None else compute_sha256(locate_model(str(init)))
        timestamp = datetime.now(UTC).isoformat(timespec="seconds")
        start = {"time": timestamp, "iteration": self.iteration, "epochs": self.settings["schedule"]["epochs"]}
        self.record["starts"].append(start | {"device": device_description} | get_software_versions())
        self._update_record({"format": RUN_FORMAT, "status": "running"})

    def record_end(self, status: str, best_record: dict[str, Any]) -> None:
        """Write ``status``, the best model's ``best_record`` and the SHA-256 of each model file to ``run.json``."""
        model_paths = sorted([*self.path.glob("*.safetensors"), *self.path.glob("models/*.safetensors")])
        hashes = {path.relative_to(self.path).as_posix(): compute_sha256(path) for path in model_paths}
        self._update_record({"status": status, "best": best_record, "sha256": hashes})

    def _update_record(self, entries: dict[str, Any]) -> None:
        """Merge ``entries`` into ``record``, and rewrite ``run.json`` atomically."""
        self.record |= entries
        with atomic_write(self.path / "run.json") as temporary_path:
            temporary_path.write_text(json.dumps(self.record, indent=1))
