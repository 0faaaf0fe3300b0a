"""Interruptible I/O on standard input, standard output and named pipes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from realatm.errors import InputError

STANDARD_STREAM_PATH = Path("-")
_STANDARD_DESCRIPTORS_BY_MODE = {"rb": 0, "wb": 1}
_MAX_PIPE_CAPACITY_BYTES = 1 << 20
"""The read size that empties a pipe's buffer in one call."""
_tracked_readers = ContextVar[list["PipeReader"]]("tracked_readers")


def is_pipe(path: Path) -> bool:
    """Return whether ``path`` is ``-``, a FIFO or a character device."""
    return path == STANDARD_STREAM_PATH or path.is_fifo() or path.is_char_device()


@contextmanager
def open_pipe(path: Path, mode: str) -> Iterator[BinaryIO]:
    """Yield ``path`` opened in ``mode`` "rb" or "wb", unbuffered so that no frame is delayed.

    The path ``-`` is stdin or stdout. Raise ``InputError`` if ``path`` is a terminal.
    """
    is_standard_stream = path == STANDARD_STREAM_PATH
    file = _STANDARD_DESCRIPTORS_BY_MODE[mode] if is_standard_stream else path
    with open(file, mode, buffering=0, closefd=not is_standard_stream) as pipe:
        if pipe.isatty():
            raise InputError(f"{path} is a terminal; pipe the video from or to another program")
        yield pipe  # type: ignore[misc]


class PipeReader:
    """A file-like wrapper through which FFmpeg reads a pipe. FFmpeg's native reads keep blocking after SIGINT.

    ``size`` is the number of bytes read so far, and ``has_data`` is whether the producer has sent any byte.
    """

    def __init__(self, pipe: BinaryIO) -> None:
        self.pipe = pipe
        self.size = 0  # bytes read so far, for truncation checks
        self.has_data = False
        self._drained_data = b""
        _tracked_readers.get([]).append(self)

    def read(self, size: int) -> bytes:
        """Return up to ``size`` bytes, or no bytes at the end of the stream."""
        try:
            data = self.pipe.read(size)
        except KeyboardInterrupt as interrupt:  # PyAV propagates only an Exception, and would treat this as EOF
            raise InterruptedError from interrupt
        if not data:
            data, self._drained_data = self._drained_data[:size], self._drained_data[size:]
        self.size += len(data)
        self.has_data |= bool(data)
        return data

    def end_stream(self) -> None:
        """End the stream after the bytes that are already in the pipe. Call this method from a signal handler.

        The pipe's descriptor is redirected to the null device, so when Python retries the interrupted ``read``, a
        stalled producer cannot block it.
        """
        if self.pipe.closed:
            return
        descriptor = self.pipe.fileno()
        with suppress(OSError):  # the pipe is empty
            was_blocking = os.get_blocking(descriptor)
            os.set_blocking(descriptor, False)
            try:
                self._drained_data += os.read(descriptor, _MAX_PIPE_CAPACITY_BYTES)
            finally:
                os.set_blocking(descriptor, was_blocking)  # other processes may share the flag
        self.has_data |= bool(self._drained_data)
        with Path(os.devnull).open("rb") as null_device:
            os.dup2(null_device.fileno(), descriptor)


@contextmanager
def track_pipe_readers(readers: list[PipeReader]) -> Iterator[None]:
    """Append to ``readers`` each ``PipeReader`` that this thread creates within the ``with`` block."""
    with _tracked_readers.set(readers):
        yield
