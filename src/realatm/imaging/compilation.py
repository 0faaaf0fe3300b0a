"""Numba compilation with a disk cache that tolerates corrupt entries and unwritable directories."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.core.caching import FunctionCache


class _FaultTolerantCache(FunctionCache):
    """Treats an unreadable entry as a cache miss. Numba's own cache raises on every run until the file is deleted."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Return the cached compilation for the signature ``sig``, or None if it is missing or corrupt."""
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # unpickling corrupt data can raise any exception
            with suppress(OSError):
                self.flush()  # writes an empty index, so that the recompiled function replaces the entry
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        """Cache the compilation result ``data`` for the signature ``sig``, ignoring any failure."""
        with suppress(Exception):  # a full disk, or a corrupt index that could not be replaced
            super().save_overload(sig, data)


def compile_loop[F: Callable[..., Any]](*, parallel: bool = False) -> Callable[[F], F]:
    """Return a decorator like ``numba.njit(cache=True, nogil=True)``. ``parallel`` enables ``numba.prange``."""

    def compile_function(function: F) -> F:
        """Return the Numba dispatcher of ``function``, with a disk cache if a directory is writable."""
        dispatcher: Any = numba.njit(parallel=parallel, nogil=True, fastmath={"contract", "reassoc"})(function)
        with suppress(RuntimeError):  # a read-only install with no writable home has no cache directory
            dispatcher._cache = _FaultTolerantCache(function)
        return dispatcher

    return compile_function
