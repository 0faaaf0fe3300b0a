"""Matches the trainer's ranks to the processes that SLURM or submitit launched."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment

from realatm.errors import InputError


def is_submitit_job() -> bool:
    """Return whether this process is a job of Hydra's submitit launcher."""
    return "SUBMITIT_EXECUTOR" in os.environ


def count_devices(devices: int | str | Sequence[int]) -> int:
    """Return the number of devices per node that Lightning's ``devices`` argument selects."""
    if devices in (-1, "auto"):
        return max(torch.cuda.device_count(), 1)
    return devices if isinstance(devices, int) else len(devices)


def get_cluster_options(trainer_settings: dict[str, Any]) -> dict[str, Any]:
    """Return the ``Trainer`` arguments ``strategy`` and ``plugins``, each only if the cluster environment needs it.

    ``trainer_settings`` is the ``trainer`` config group, with the keys ``devices``, ``num_nodes`` and ``strategy``.

    Raises:
        InputError: The job's task or node count does not match ``devices`` and ``num_nodes``.
    """
    device_count, node_count = count_devices(trainer_settings["devices"]), trainer_settings["num_nodes"]
    rank_count = device_count * node_count
    options: dict[str, Any] = {}
    if rank_count > 1 and trainer_settings["strategy"] == "auto":
        options["strategy"] = "ddp_find_unused_parameters_true"
    if TorchElasticEnvironment.detect():
        return options
    is_slurm = SLURMEnvironment.detect()
    task_count = int(os.environ["SLURM_NTASKS"] if is_slurm else os.environ.get("SUBMITIT_LOCAL_NTASKS", 1))
    if is_submitit_job() and not is_slurm and max(task_count, rank_count) > 1:
        raise InputError(
            f"submitit's local executor runs one rank for each job, not {max(task_count, rank_count)}; "
            "set trainer.devices=1, or remove hydra/launcher"
        )
    if not is_slurm:
        return options
    if task_count == node_count == 1 and device_count > 1 and not is_submitit_job():
        return options | {"plugins": [LightningEnvironment()]}  # the single task spawns the other ranks
    slurm_node_count = int(os.environ.get("SLURM_NNODES", node_count))
    if task_count != rank_count or slurm_node_count != node_count:
        option_name = "hydra.launcher.tasks_per_node" if is_submitit_job() else "--ntasks-per-node"
        raise InputError(
            f"SLURM started {task_count} task(s) on {slurm_node_count} node(s), but trainer.devices={device_count} "
            f"and trainer.num_nodes={node_count}; pass {option_name}={device_count} on {node_count} node(s), "
            "or change the trainer to match"
        )
    os.environ.setdefault("SLURM_NTASKS_PER_NODE", str(device_count))  # Lightning rejects --ntasks without it
    return options
