"""Atomic writes: an output is either complete or absent, and replaces existing files only on request."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from realatm.errors import InputError
from realatm.renaming import rename_path_if_absent, replace_path_with_retries

STAGING_PREFIX = ".partial-"  # the name prefix of the hidden directory in which an output is written


def _has_existing_content(target: Path) -> bool:
    """Return whether ``target`` is a file, or a directory that contains anything other than staging directories."""
    if not target.is_dir():
        return target.exists()
    return any(not path.name.startswith(STAGING_PREFIX) for path in target.iterdir())


def list_visible_files(directory: Path) -> list[Path]:
    """Return the files and symbolic links under ``directory``, except hidden ones and those in hidden directories."""
    files = (path for path in directory.rglob("*") if path.is_symlink() or not path.is_dir())
    return [path for path in files if not any(part.startswith(".") for part in path.relative_to(directory).parts)]


def validate_output_path(target: Path, input_paths: list[Path], overwrite: bool) -> None:
    """Raise an ``InputError`` if ``target`` is or contains one of ``input_paths``.

    Existing content at ``target`` is an error too, unless ``overwrite`` is set.
    """
    if not target.exists():
        return
    for path in input_paths:
        if path.exists() and any(target.samefile(ancestor) for ancestor in (path, *path.resolve().parents)):
            raise InputError(f"writing {target} would overwrite the input {path}; pass another --output")
    if not overwrite and _has_existing_content(target):
        raise InputError(f"{target} already exists; pass another --output, or --overwrite")


def validate_report_directory(target: Path, report_names: tuple[str, ...], overwrite: bool) -> None:
    """Raise an ``InputError`` if ``target`` is a file, or has a non-hidden entry that is not in ``report_names``.

    ``report_names`` are the names of the files and directories that the calling command writes. If ``target`` already
    contains any of them, that is an error too, unless ``overwrite`` is set.
    """
    validate_output_path(target, [], overwrite)
    if target.is_file() or any(path.name not in report_names for path in target.glob("[!.]*")):
        raise InputError(
            f"{target} is not an earlier output of this command, so it will not be replaced; pass another --output"
        )


def _is_replaceable_by(target: Path, source: Path) -> bool:
    """Return whether merging ``source`` into ``target`` would only replace files with files."""
    if not target.exists():
        return True
    if source.is_dir():
        return target.is_dir() and all(_is_replaceable_by(target / path.name, path) for path in source.iterdir())
    return target.is_file()


def _list_moves(source: Path, target: Path) -> list[tuple[Path, Path]]:
    """Return the renames, as ``(origin, destination)`` pairs, that merge ``source`` into ``target``."""
    if source.is_dir() and target.is_dir():
        return [move for path in source.iterdir() for move in _list_moves(path, target / path.name)]
    return [(source, target)]


def _merge_directories(source: Path, target: Path, outdated_paths: list[Path], backup_directory: Path) -> None:
    """Merge ``source`` into ``target``, and remove ``outdated_paths``. An error or a signal rolls back every change.

    Replaced and outdated files are moved to ``backup_directory``, from which a rollback moves them back.
    """
    moves = _list_moves(source, target)
    old_paths = [*outdated_paths, *(path for _, path in moves if os.path.lexists(path))]
    backups = [(path, backup_directory / str(index) / path.name) for index, path in enumerate(old_paths)]

    def undo_move(origin: Path, destination: Path) -> None:
        """Move ``destination`` back to ``origin``, unless ``origin`` exists because the move did not happen."""
        if not os.path.lexists(origin):
            replace_path_with_retries(destination, origin)

    with ExitStack() as rollback:
        for origin, destination in (*backups, *moves):
            destination.parent.mkdir(parents=True, exist_ok=True)
            rollback.callback(undo_move, origin, destination)
            replace_path_with_retries(origin, destination)
        rollback.pop_all()
    for directory in {path.parent for path in outdated_paths}:
        with suppress(OSError):  # the directory is not empty
            directory.rmdir()


def _commit_output(
    temporary_path: Path, target: Path, overwrite: bool, is_outdated: Callable[[Path], bool] | None
) -> bool:
    """Move ``temporary_path`` to ``target`` and return True, or return False if ``target`` must not be replaced.

    Args:
        overwrite: Whether existing content at ``target`` may be replaced.
        is_outdated: Called with each file in the directory ``target`` that is not replaced; true deletes that file.
    """
    if rename_path_if_absent(temporary_path, target):
        return True
    if not _is_replaceable_by(target, temporary_path) or (not overwrite and _has_existing_content(target)):
        return False
    if temporary_path.is_dir():
        unreplaced_paths = (
            path for path in list_visible_files(target) if not (temporary_path / path.relative_to(target)).exists()
        )
        outdated_paths = list(filter(is_outdated, unreplaced_paths)) if is_outdated else []
        _merge_directories(temporary_path, target, outdated_paths, temporary_path.parent.with_name("old"))
    else:
        replace_path_with_retries(temporary_path, target)
    return True


def _move_to_fallback_path(temporary_path: Path, target: Path) -> Path:
    """Move ``temporary_path`` to the first unused name ``<stem>_2``, ``<stem>_3``, ... beside ``target``.

    Return the new path, or ``temporary_path`` if the move fails.
    """
    suffix = "" if temporary_path.is_dir() else target.suffix
    candidates = (target.with_name(f"{target.name.removesuffix(suffix)}_{number}{suffix}") for number in count(2))
    with suppress(OSError):
        return next(path for path in candidates if rename_path_if_absent(temporary_path, path))
    return temporary_path


def _is_input_file_error(error: OSError, staging_directory: Path, target: Path) -> bool:
    """Return whether ``error`` names an existing path that does not belong to the output.

    The output's paths are ``target``, its ancestors, and everything in ``staging_directory``.
    """
    filename = str(error.filename)
    return (
        os.path.lexists(filename)
        and staging_directory.name not in filename
        and Path(filename) not in (target, *target.parents)
    )


@contextmanager
def atomic_write(
    target: Path, overwrite: bool = True, is_outdated: Callable[[Path], bool] | None = None
) -> Iterator[Path]:
    """Yield a hidden temporary path for a file or a directory, and move it to ``target`` if the block succeeds.

    In an existing directory, only files with the same names as the new files are replaced.

    Args:
        overwrite: Whether to replace content that exists at ``target`` when the block ends.
        is_outdated: Called with each file in the directory ``target`` that is not replaced; true deletes that file.

    Raises:
        InputError: Writing failed, or ``target`` cannot be replaced, as on Windows while it is open. If it cannot be
            replaced, ``target`` is unchanged, and the message gives the fallback path of the result.
    """
    target = target.resolve()
    # An existing directory may be a mount point, and a rename cannot cross file systems.
    staging_directory = (target if target.is_dir() else target.parent) / f"{STAGING_PREFIX}{secrets.token_hex(4)}"
    temporary_path = staging_directory / "new" / target.name
    result_path = None
    try:
        temporary_path.parent.mkdir(parents=True)
        yield temporary_path
        if temporary_path.is_file():
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
        try:
            if _commit_output(temporary_path, target, overwrite, is_outdated):
                return
            cause = f"{target} has content that conflicts with the output, so it was not replaced"
        except OSError as error:
            if not temporary_path.exists():
                raise
            cause = f"cannot replace {target} ({error.strerror}), which another program may have open"
        result_path = _move_to_fallback_path(temporary_path, target)
        raise InputError(f"{cause}; the result is at {result_path}")
    except OSError as error:
        if _is_input_file_error(error, staging_directory, target):
            raise
        raise InputError(f"cannot write {target}: {error.strerror or error}") from error
    finally:
        if result_path != temporary_path:
            shutil.rmtree(staging_directory, ignore_errors=True)
