"""Runs ``probes.py``, and prints rows of a Markdown table."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path


def run_probe(
    *arguments: object, implementation: str = "product", core_count: int | None = None, stdin_path: Path | None = None
) -> dict:
    """Run ``probes.py`` in a subprocess, and return its measurements.

    The keys are ``seconds`` (the measured duration), ``megabytes`` (peak memory) and ``wall`` (the process's seconds).

    Args:
        arguments: A key of ``probes.PROBES``, followed by that function's arguments.
        implementation: ``"product"``, or ``"direct"`` for the unoptimized baseline.
        core_count: The number of CPU cores that the process may use; all by default.
        stdin_path: A file to pipe to the process's standard input.
    """
    command = [sys.executable, Path(__file__).with_name("probes.py"), implementation, *map(str, arguments)]
    set_affinity = (
        (lambda: os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:core_count])) if core_count else None
    )
    stdin_bytes = stdin_path.read_bytes() if stdin_path else None
    start_time = time.perf_counter()
    result = subprocess.run(command, input=stdin_bytes, capture_output=True, preexec_fn=set_affinity)
    wall_seconds = time.perf_counter() - start_time
    if result.returncode:
        sys.exit(result.stderr.decode())
    return json.loads(result.stdout.splitlines()[-1]) | {"wall": wall_seconds}


def print_table_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)
