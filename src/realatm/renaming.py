"""Renames that do not replace their target, and renames that tolerate Windows' file locks."""

import ctypes
import errno
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

RENAME_RETRY_DELAYS_SECONDS = (0.05, 0.15, 0.4)
_AT_FDCWD, _RENAME_NOREPLACE = -100, 1  # Linux's values for renameat2


def replace_path_with_retries(source: Path, target: Path) -> None:
    """Rename ``source`` over ``target``, retrying a ``PermissionError`` after ``RENAME_RETRY_DELAYS_SECONDS``.

    Windows raises that error while another program, such as a virus scanner, has either file open.
    """
    for delay in RENAME_RETRY_DELAYS_SECONDS:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(delay)
    source.replace(target)


def _rename_noreplace(source: Path, target: Path) -> bool:
    """Rename ``source`` to ``target`` with Linux's ``RENAME_NOREPLACE``, and return whether that succeeded.

    Unlike a hard link, this flag works on FAT and exFAT.
    """
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return bool(renameat2 and renameat2(_AT_FDCWD, bytes(source), _AT_FDCWD, bytes(target), _RENAME_NOREPLACE) == 0)


def rename_path_if_absent(source: Path, target: Path) -> bool:
    """Move the file or directory ``source`` to ``target`` atomically and return True, or False if ``target`` exists."""
    try:
        os.link(source, target)
    except FileExistsError:
        return False
    except OSError:  # a directory, or a file system without hard links
        pass
    else:
        with suppress(PermissionError):
            source.unlink()
        return True
    if _rename_noreplace(source, target):
        return True
    if os.path.lexists(target):
        return False
    try:
        source.rename(target)  # exclusive on Windows, and for a non-empty directory everywhere
    except OSError as error:
        if error.errno in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
            return False
        raise
    return True
