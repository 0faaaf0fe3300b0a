"""The format version of a run directory, which ``run.json`` records."""

import json
from pathlib import Path
from typing import Any

from realatm.errors import InputError

RUN_FORMAT = 2
"""The format that this release writes. ``training/migrations.py`` converts the settings of earlier formats."""


def read_run_record(run_directory: Path) -> dict[str, Any]:
    """Return the contents of ``run.json``, with ``format`` set to 1 if the file or that key is absent.

    The other keys are those of ``RunDirectory.record``.

    Raises:
        InputError: The file is corrupt, or its format is newer than ``RUN_FORMAT``.
    """
    path = run_directory / "run.json"
    try:
        record = {"format": 1} | (json.loads(path.read_bytes()) if path.is_file() else {})
        is_newer = record["format"] > RUN_FORMAT
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a valid run record ({error}); restore it or delete it") from error
    if is_newer:
        raise InputError(f"{run_directory} has run format {record['format']}, newer than {RUN_FORMAT}; upgrade realatm")
    return record
