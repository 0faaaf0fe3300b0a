"""Exceptions that commands report as a one-line message instead of a traceback."""

from importlib.util import find_spec


class InputError(ValueError):
    """An error that the user can correct. The message has the form ``cause; remedy``."""


class TruncatedRecordingError(InputError):
    """An input pipe failed in mid-stream. The output is valid, and contains the frames from before the failure."""


def require_extra(module: str, extra: str) -> None:
    """Raise an ``InputError`` that names the ``extra`` to install, if the optional ``module`` is not installed."""
    if find_spec(module) is None:
        raise InputError(f"the optional dependency {module} is not installed; install realatm with its [{extra}] extra")
