"""Logs the result tables of a command to a separate W&B run."""

import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from realatm.errors import InputError
from realatm.evaluation.tables import Table


def _parse_number(cell: object) -> float | None:
    """Return the number on the first line of ``cell``, with a percentage as a fraction, or None if it has none."""
    text = str(cell).partition("\n")[0]
    with suppress(ValueError):
        return round(float(text[:-1]) / 100, 6) if text.endswith("%") else float(text)
    return None


def convert_to_columns(table: Table) -> dict[str, list[Any]]:
    """Return the cells of ``table`` by heading, as numbers that W&B can sort. Intervals get their own columns."""
    labels, *numeric_columns = zip(*table.rows, strict=True)
    columns: dict[str, list[Any]] = {"Method": list(labels)}
    for heading, cells in zip(table.header[1:], numeric_columns, strict=True):
        columns[heading] = [_parse_number(cell) for cell in cells]
        if any(intervals := [str(cell).partition("\n")[2] for cell in cells]):
            columns[f"{heading} 95% interval"] = intervals
    return columns


def log_tables(
    tables: dict[str, Table], command: str, directory: Path, project: str, mode: Literal["offline", "online"]
) -> None:
    """Log ``tables``, by W&B key, to a new run of ``project`` that is named ``command``, in ``directory/wandb``.

    The run's URL, or for an offline run the command that uploads it, is printed to standard error.
    """
    if mode == "offline":
        os.environ["WANDB_ERROR_REPORTING"] = "false"
    import wandb

    settings = wandb.Settings(silent=True, console="off")
    try:
        with wandb.init(
            project=project, dir=directory, name=command, config={"name": command}, mode=mode, settings=settings
        ) as run:
            for key, table in tables.items():
                columns = convert_to_columns(table)
                run.log({key: wandb.Table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])})
            sync_command = shlex.join(["wandb", "sync", str(Path(run.dir).parent)])
            print(f"To upload the tables to W&B: {sync_command}" if run.offline else run.url, file=sys.stderr)
    except wandb.Error as error:
        remedy = "run `wandb login`, or log offline with --wandb" if mode == "online" else "check --wandb-project"
        raise InputError(f"cannot log to the W&B project {project!r} ({error}); {remedy}") from error
