"""Termination signal handling: a signal finalizes a recording from a pipe, and aborts any other command."""

import math
import os
import signal
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic

from realatm.media.pipes import PipeReader

DEBOUNCE_SECONDS = 1.0
"""Shells and launchers forward the signals that they receive, so one event often arrives several times."""
SIGINT_COUNT_TO_DISCARD = 3
"""The number of SIGINTs that aborts a recording and discards its output."""
_FINISHING_MESSAGE = b"\nrealatm: finishing with the frames received so far; two more Ctrl-C discard them\n"


@dataclass
class InterruptHandler:
    """A signal handler that ends the input streams, or raises ``KeyboardInterrupt`` if no recording is in progress.

    Args:
        pipe_readers: The readers of the input pipes that the command records from.
        signal_numbers: The signals received, except those within ``DEBOUNCE_SECONDS`` of the previous one.
        has_aborted: Whether the handler has raised ``KeyboardInterrupt``.
    """

    pipe_readers: list[PipeReader] = field(default_factory=list)
    signal_numbers: list[int] = field(default_factory=list)
    has_aborted: bool = False
    _last_signal_time: float = -math.inf

    @property
    def exit_code(self) -> int:
        """The conventional shell exit code for the first signal received."""
        return 128 + self.signal_numbers[0]

    def __call__(self, signal_number: int, _: object) -> None:
        if monotonic() - self._last_signal_time < DEBOUNCE_SECONDS:
            return
        self._last_signal_time = monotonic()
        self.signal_numbers.append(signal_number)
        for reader in self.pipe_readers:
            reader.end_stream()
        is_recording = any(reader.has_data for reader in self.pipe_readers)
        if not is_recording or self.signal_numbers.count(signal.SIGINT) >= SIGINT_COUNT_TO_DISCARD:
            self.has_aborted = True
            raise KeyboardInterrupt  # unwinding removes incomplete outputs
        if len(self.signal_numbers) == 1:
            with suppress(OSError):
                os.write(2, _FINISHING_MESSAGE)  # sys.stderr is not reentrant
