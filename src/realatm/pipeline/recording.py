"""Preserves the frames that were read from an input pipe before a read error, since a pipe cannot be reread."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from realatm.errors import InputError
from realatm.media.frame import Frame
from realatm.pipeline.selection import FrameSource


@dataclass(frozen=True)
class RecoverableFrameSource(FrameSource):
    """A frame source that treats a pipe's read error after the first frame as end of stream, to finalize the output.

    Args:
        read_errors: The list to which the read error is appended, for the caller to report once the output is complete.
    """

    read_errors: list[Exception] = field(default_factory=list)

    def __iter__(self) -> Iterator[Frame]:
        has_frames = False
        try:
            for frame in super().__iter__():
                has_frames = True
                yield frame
        except (InputError, OSError) as error:
            if self.is_rereadable or not has_frames or isinstance(error, InterruptedError):
                raise
            self.read_errors.append(error)
