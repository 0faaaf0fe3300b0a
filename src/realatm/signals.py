"""Handles termination signals, and write errors on the standard streams after the terminal closes."""

import errno
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO


def get_termination_signals() -> list[signal.Signals]:
    """Return SIGINT, SIGTERM, and SIGHUP unless the platform lacks it or ``nohup`` ignores it."""
    signal_numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal_numbers.append(signal.SIGHUP)
    return signal_numbers


@contextmanager
def handle_termination_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Install ``handler(signal_number, frame)`` for the termination signals for the duration of the block."""
    with ExitStack() as stack:
        for signal_number in get_termination_signals():
            stack.callback(signal.signal, signal_number, signal.signal(signal_number, handler))
        yield


class _DetachableStream:
    """A text stream that redirects itself to the null device once its terminal or its pipe is closed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _detach_on_hangup(self) -> Iterator[None]:
        """Suppress EIO and EPIPE within the block, and redirect the stream to the null device if one occurs."""
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
            with Path(os.devnull).open("wb") as null_device:  # so that the flush at exit succeeds too
                os.dup2(null_device.fileno(), self._stream.fileno())

    def write(self, text: str) -> int:
        """Write ``text``, or discard it if the stream's terminal or pipe is closed, and return its length."""
        with self._detach_on_hangup():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._detach_on_hangup():
            self._stream.flush()


@contextmanager
def tolerate_closed_terminal() -> Iterator[None]:
    """Discard output to a closed terminal or pipe within the block, so that ``print`` does not raise there."""
    stdout, stderr = _DetachableStream(sys.stdout), _DetachableStream(sys.stderr)
    with redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            yield
        finally:
            stdout.flush()
