"""Background restoration jobs, which the web page can poll for progress and cancel."""

import logging
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from time import monotonic
from typing import Literal

from realatm.errors import InputError
from realatm.media.sources import Source
from realatm.media.video.writer import OutputSettings
from realatm.memory import describe_allocation_failure
from realatm.pipeline.conversion import Conversion
from realatm.ui.options import JobOptions

log = logging.getLogger(__name__)
MIN_TIMED_FRAME_COUNT = 3
"""The remaining time is estimated once this number of frames after the first has been timed."""


class JobCancelled(Exception):
    """Raised when a job or preview has been cancelled or superseded."""


class CancellationToken(Event):
    """A thread-safe flag for cooperative cancellation."""

    def raise_if_cancelled(self, *_: object) -> None:
        """Raise ``JobCancelled`` if the flag is set. Arguments are ignored, so that this can serve as a callback."""
        if self.is_set():
            raise JobCancelled


def format_error(error: Exception) -> str:
    """Return a one-line message for ``error`` to show on the web page. Log the traceback of an unexpected error."""
    if message := describe_allocation_failure(error):
        return message
    if isinstance(error, InputError | OSError):
        return " ".join(str(error).splitlines())
    log.error("Unexpected error in realatm ui", exc_info=error)
    return f"unexpected {type(error).__name__}; see the traceback in the terminal"


@dataclass
class Job:
    """A callable that restores one source, and records its state and progress.

    Args:
        output_path: The output file. Its directory belongs to this job, and is deleted on failure or cancellation.
        notes: Messages from the restoration, or the error message if it failed.
        completed_frame_count: The number of frames completed in the current pass.
        total_frame_count: The number of frames per pass, or None if unknown.
        pass_count: The number of passes over the frames started so far. Stacking a still takes several.
        remaining_seconds: The estimated time until the current pass ends, or None if unknown.
    """

    source: Source
    options: JobOptions
    output_path: Path
    state: Literal["waiting", "running", "done", "cancelled", "failed"] = "waiting"
    notes: list[str] = field(default_factory=list)
    completed_frame_count: int = 0
    total_frame_count: int | None = None
    pass_count: int = 1
    remaining_seconds: float | None = None
    cancellation: CancellationToken = field(default_factory=CancellationToken)
    _first_frame_time: float = 0.0  # seconds, from monotonic()

    def update_progress(self, _: Source, completed_count: int, total_count: int | None) -> None:
        """Record ``completed_count`` of ``total_count`` frames (None if unknown), and update ``remaining_seconds``.

        Raise ``JobCancelled`` if the job has been cancelled.
        """
        self.cancellation.raise_if_cancelled()
        if completed_count == self.completed_frame_count and completed_count:
            return
        if completed_count < self.completed_frame_count:
            self.pass_count += 1
        # The first frame's latency includes model loading and lookahead, so timing starts after it.
        if completed_count <= 1:
            self._first_frame_time = monotonic()
            self.remaining_seconds = None
        elif total_count and completed_count > MIN_TIMED_FRAME_COUNT:
            seconds_per_frame = (monotonic() - self._first_frame_time) / (completed_count - 1)
            self.remaining_seconds = seconds_per_frame * max(total_count - completed_count, 0)
        self.completed_frame_count = completed_count
        self.total_frame_count = total_count

    def _restore_source(self) -> None:
        """Restore ``source`` and write the result to ``output_path``."""
        self.cancellation.raise_if_cancelled()
        self.state = "running"
        restoration = self.options.restoration
        settings = OutputSettings(keep_location=self.options.keep_location)
        conversion = Conversion(
            restoration, restoration.still, self.options.selection, settings, self.notes.append, self.update_progress
        )
        conversion.convert_input(self.source.path, self.output_path, sources=[self.source])

    def __call__(self) -> None:
        """Run the job. Errors are reported through ``state`` and ``notes`` instead of being raised."""
        try:
            self._restore_source()
        except Exception as error:
            shutil.rmtree(self.output_path.parent, ignore_errors=True)
            is_cancelled = self.cancellation.is_set()
            self.notes = [] if is_cancelled else [format_error(error)]
            self.state = "cancelled" if is_cancelled else "failed"
        else:
            self.state = "done"
