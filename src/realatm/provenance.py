"""Software versions and file hashes, which reports and run directories record for reproducibility."""

import hashlib
import json
import platform
import subprocess
from contextlib import suppress
from importlib.metadata import distribution, version
from pathlib import Path

PROJECT_ROOT = Path(__file__).parents[2]


def compute_sha256(path: Path) -> str:
    """Return the SHA-256 of the file at ``path``, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_commit_hash() -> str | None:
    """Return the Git commit hash of realatm's checkout or pip installation, or None if it is unknown.

    The hash of a checkout with uncommitted changes has the suffix ``-dirty``.
    """
    if (PROJECT_ROOT / ".git").exists() and (PROJECT_ROOT / "src" / "realatm").is_dir():
        command = ["git", "-C", str(PROJECT_ROOT), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        with suppress(OSError, subprocess.CalledProcessError):
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    direct_url = json.loads(distribution("realatm").read_text("direct_url.json") or "{}")
    return direct_url.get("vcs_info", {}).get("commit_id")


def get_software_versions() -> dict[str, str | None]:
    """Return realatm's ``version`` and ``commit`` (None if unknown), and the ``python`` and ``torch`` versions."""
    return {
        "version": version("realatm"),
        "commit": get_commit_hash(),
        "python": platform.python_version(),
        "torch": version("torch"),
    }
