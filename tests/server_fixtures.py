"""Runs ``realatm ui`` in a subprocess for the tests of the web interface."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

TIMEOUT_SECONDS = 180
"""The timeout of each wait. It is far above the expected duration of any operation."""


@dataclass
class RunningServer:
    """A ``realatm ui`` subprocess, and the URL that it printed."""

    process: subprocess.Popen
    url: str
    port: int
    workspace_key: str
    temporary_directory: Path

    def list_temporary_files(self):
        """Return the sorted file names of the server's uploads and outputs."""
        return sorted(path.name for path in self.temporary_directory.glob("realatm-ui-*/**/*") if path.is_file())


@contextmanager
def run_ui_server(temporary_directory, *arguments):
    """Yield a ``RunningServer`` for ``realatm ui *arguments``, with ``temporary_directory`` as its ``TMPDIR``."""
    temporary_directory.mkdir()
    command = [sys.executable, "-c", "from realatm.cli import main; main()", "ui", "--no-browser", *map(str, arguments)]
    environment = os.environ | {"TMPDIR": str(temporary_directory)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            match = re.search(r"http://127\.0\.0\.1:(\d+)/#(\S+)", process.stdout.readline())
            yield RunningServer(process, match[0], int(match[1]), match[2], temporary_directory)
        finally:
            process.terminate()
