"""The server-side state of one user session. All of its files are under one temporary directory."""

import os
import re
import shutil
import tempfile
from collections import deque
from concurrent.futures import Executor
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import IO

from realatm.errors import InputError
from realatm.media.frame import Frame
from realatm.media.info import ignore_message
from realatm.media.sources import Source, find_sources
from realatm.pipeline.preview import Preview, create_preview, read_frame_at
from realatm.pipeline.selection import FrameSource, Selection
from realatm.ui.jobs import CancellationToken, Job, JobCancelled
from realatm.ui.options import JobOptions

INITIAL_SEEK_BACKOFF_SECONDS = 0.25
"""The search for a clip's last frame first seeks to this offset before the declared end."""


@dataclass(frozen=True)
class Scene:
    """A ``source`` (one image or clip) that is open in a workspace.

    Args:
        display_path: The path shown to the user. For an upload, this is its original file name.
        selection: The command line's options for decoding the source, such as ``--fps`` and ``--bayer``.
    """

    source: Source
    display_path: Path
    selection: Selection

    def read_frame(self, timestamp: float) -> Frame:
        """Return the first frame at or after ``timestamp``, in seconds."""
        return read_frame_at(FrameSource(self.source, self.selection), timestamp)

    @cached_property
    def last_timestamp(self) -> float:
        """The timestamp of the last frame, in seconds, or 0 for an image.

        The container's duration may be inaccurate or missing, so decoding starts ``INITIAL_SEEK_BACKOFF_SECONDS``
        before the declared end, and that offset is quadrupled until a frame is decoded.
        """
        info, backoff_seconds = self.source.info, INITIAL_SEEK_BACKOFF_SECONDS
        start_seconds = float(info.frame_count / info.frame_rate)
        while self.source.is_clip:
            start_seconds = max(start_seconds - backoff_seconds, 0.0)
            if last_frames := deque(self.source.read_frames(start_seconds, notify=ignore_message), maxlen=1):
                return info.pts_to_seconds(last_frames[0].pts)
            if not start_seconds:
                break
            backoff_seconds *= 4
        return 0.0


class Workspace:
    """One session's scenes, latest preview and jobs.

    Args:
        directory: The temporary directory for uploads and outputs.
        default_options: The options from the command line.
        executor: A single-threaded executor for all model inference. PyTorch can crash if two threads use MPS.
    """

    def __init__(self, directory: Path, default_options: JobOptions, executor: Executor) -> None:
        self.directory = directory
        self.default_options = default_options
        self.executor = executor
        self.scenes: list[Scene] = []
        self.jobs: list[Job] = []
        self.preview_pixel_aspect_ratio: Fraction | None = None
        self._previews: dict[int, Preview] = {}
        self._preview_count = 0
        self._preview_cancellation = CancellationToken()

    def _create_subdirectory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.directory))

    def _create_scene(self, source: Source, display_path: Path) -> Scene:
        """Return a scene for ``source`` with the command line's ``Selection``, shown as ``display_path``."""
        selection = self.default_options.selection
        return Scene(selection.configure_source(source), display_path, selection)

    def strip_temporary_paths(self, message: str) -> str:
        """Return ``message`` with each temporary file's path reduced to its file name."""
        separator = re.escape(os.sep)
        return re.sub(rf"{re.escape(str(self.directory))}{separator}\w+{separator}", "", message)

    def add_sources(self, sources: list[Source]) -> None:
        """Add a scene for each of ``sources``, without copying its files."""
        self.scenes += [self._create_scene(source, source.path) for source in sources]

    def add_upload(self, name: str, content: IO[bytes]) -> None:
        """Save ``content`` as the file ``name`` and add it as a scene. On any error, delete the file and re-raise."""
        if name in ("", "..") or name != Path(name).name or "\0" in name:
            raise InputError(f"{name!r} is not a valid file name; use a non-empty name without a directory or a NUL")
        path = self._create_subdirectory() / name
        try:
            with path.open("wb") as file:
                shutil.copyfileobj(content, file)
            scene = self._create_scene(find_sources(path)[0], Path(name))
            scene.read_frame(0.0)
        except BaseException:
            shutil.rmtree(path.parent)
            raise
        self.scenes.append(scene)

    def create_preview(self, scene: Scene, options: JobOptions, timestamp: float) -> int:
        """Compute a preview of ``scene`` at ``timestamp`` seconds, and return the preview's ID.

        The previous preview is cancelled or discarded.
        """
        self._preview_cancellation.set()
        cancellation = self._preview_cancellation = CancellationToken()
        frame_source = FrameSource(
            scene.source, options.selection, requires_uniform_size=True, on_frame=cancellation.raise_if_cancelled
        )

        def replace_preview() -> int:
            """Discard the stored preview, compute the new one, and return its ID. Runs on ``executor``."""
            cancellation.raise_if_cancelled()
            self._previews.clear()
            self._preview_count += 1
            self.preview_pixel_aspect_ratio = scene.source.info.pixel_aspect_ratio
            self._previews[self._preview_count] = create_preview(options.restoration, frame_source, timestamp)
            return self._preview_count

        return self.executor.submit(replace_preview).result()

    def get_preview(self, preview_id: int) -> Preview:
        """Return the preview with ``preview_id``, or raise ``JobCancelled`` if it has been replaced."""
        if (preview := self._previews.get(preview_id)) is None:
            raise JobCancelled
        return preview

    def start_job(self, scene: Scene, options: JobOptions) -> None:
        """Queue a job that restores ``scene`` into a new subdirectory."""
        job = Job(scene.source, options, self._create_subdirectory() / options.get_output_name(scene.source))
        self.jobs.append(job)
        self.executor.submit(job)

    def cancel_pending_work(self) -> None:
        """Cancel the preview in progress and all unfinished jobs."""
        self._preview_cancellation.set()
        for job in self.jobs:
            job.cancellation.set()
