"""The job of ``realatm restore``, as one sequence of stages for each type of input."""

from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction

from torch import Tensor

from realatm.errors import InputError
from realatm.fusion.analysis.shot_detection import analyze_frames
from realatm.fusion.motion.stabilization import StabilizationMode
from realatm.fusion.stacking.stacker import HalfStacks, Stacker
from realatm.media.frame import Frame
from realatm.media.image.formats import get_image_format
from realatm.pipeline.frame_reader import (
    ClipReader,
    build_output_frame,
    promote_to_16_bits,
    read_still_input,
    replace_rgb,
)
from realatm.pipeline.frame_writer import FrameWriter
from realatm.pipeline.selection import FrameSource
from realatm.restoration.clip_stages import compose_frames, sharpen_frames
from realatm.restoration.concurrency import map_items_in_order
from realatm.restoration.postprocessing import compose_stack
from realatm.restoration.report import RestorationReport
from realatm.restoration.restorer import Restorer, get_default_model
from realatm.restoration.verification import SplitHalfConsistency, compute_split_half_consistency

CAMERA_IMAGE_FORMATS = ("JPEG", "HEIF")


def restore_clip(source: FrameSource, restorer: Restorer, writer: FrameWriter, job: RestorationJob) -> None:
    """Restore the clip ``source`` with a temporal model, and pass the frames to ``writer``.

    Each stage is a lazy iterator, so memory use is constant. With ``job.compare``, input and result are side by side.
    """
    reader, report = ClipReader(source), RestorationReport()
    options = restorer.get_stream_options(reader.frame_shape, prefetch=not reader.is_live, live=reader.is_live)

    pixels = reader.read_pixels()
    analyzed_frames = analyze_frames(pixels)
    fused_frames = restorer.fuse_frames(analyzed_frames, options)
    sharpened_frames = sharpen_frames(fused_frames, restorer.postprocessor, options.worker_count)
    composed_frames = compose_frames(sharpened_frames, options.worker_count, report)
    writer.write_frames(reader.attach_metadata(composed_frames, job.compare))

    source.notify(str(report))


def restore_clip_per_frame(source: FrameSource, restorer: Restorer, writer: FrameWriter, job: RestorationJob) -> None:
    """Restore the clip ``source`` with a single-frame model, without fusion, and pass the frames to ``writer``.

    With ``job.compare``, input and result are side by side.
    """
    reader = ClipReader(source)
    options = restorer.get_stream_options(reader.frame_shape, prefetch=not reader.is_live, live=reader.is_live)

    pixels = reader.read_pixels()
    sharpened_frames = map_items_in_order(restorer.postprocessor.restore_single_frame, pixels, options.worker_count)
    writer.write_frames(reader.attach_metadata(sharpened_frames, job.compare))


def restore_image(source: FrameSource, restorer: Restorer, writer: FrameWriter, job: RestorationJob) -> None:
    """Restore the single image ``source``, and pass it to ``writer``, beside its input if ``job.compare`` is set."""
    writer.write_frames(build_output_frame(frame, restorer(frame.pixels), job.compare) for frame in source)


def restore_still(source: FrameSource, restorer: Restorer, writer: FrameWriter, job: RestorationJob) -> None:
    """Fuse all frames of the static scene ``source`` into one image of at least 16 bits, and pass it to ``writer``.

    ``job`` supplies ``keep_fraction``, ``sharpen``, ``compare`` and ``on_verification``.
    """
    report, postprocessor = RestorationReport(), restorer.postprocessor

    first_frame, pixels = read_still_input(source)
    with restorer.open_stacker(pixels, job.keep_fraction) as stacker:  # analyzes the frames
        halves = _stack_halves(stacker, source) if job.on_verification else None  # first, since it may raise InputError
        stack = stacker.stack_frames()
    sharpened_image = postprocessor.sharpen_stack(stack) if job.sharpen else stack.conditioned.fused_image
    still_image = compose_stack(sharpened_image, stack)
    first_frame = promote_to_16_bits(source.intersect_missing_samples(first_frame))
    writer.write_frames([build_output_frame(first_frame, replace_rgb(first_frame, still_image).pixels, job.compare)])

    report.record_stack(stack)
    if halves and job.on_verification:
        consistency = compute_split_half_consistency(halves, postprocessor, job.sharpen)
        report.agreement = consistency.agreement
        job.on_verification(first_frame, still_image, consistency, source.source.info.pixel_aspect_ratio)
    source.notify(str(report))


def _stack_halves(stacker: Stacker, source: FrameSource) -> HalfStacks | None:
    """Return a stack of each half of the frames of ``stacker``, for the split-half check.

    ``Stacker.stack_halves`` raises ``InputError`` if the frames are too few or too small. If ``source`` is a pipe,
    which cannot be reread, that error is passed to ``source.notify`` and None is returned, so that the still is written
    anyway.
    """
    try:
        return stacker.stack_halves()
    except InputError as error:
        if source.is_rereadable:
            raise
        source.notify(f"the still was not verified: {error}")
        return None


def _warn_about_photo_burst(source: FrameSource) -> None:
    """Call ``source.notify`` if the frames of the clip ``source`` are separate files in ``CAMERA_IMAGE_FORMATS``.

    The user may have intended such photos to be restored individually instead of being fused.
    """
    files = source.source.files
    image_format = get_image_format(files[0]) if len(set(files)) > 1 else None
    if image_format and image_format.name in CAMERA_IMAGE_FORMATS:
        source.notify(f"{len(files)} images of one scene were fused as a clip; --model realatm restores each alone")


@dataclass(frozen=True)
class RestorationJob:
    """The options of ``realatm restore``. Calling it restores one source; each model is loaded only once.

    Args:
        model: A shipped model's name, a model file or a run directory. By default, it depends on the source's type.
        tile: The tile size for large frames, in pixels. By default, it depends on the device.
        amount: The strength of the restoration, from 0 to 2.
        stabilization: ``smooth`` removes camera shake, ``lock`` removes all camera motion, and ``off`` preserves it.
        scale: The downsampling factor at which a clip is fused. By default, it is estimated.
        network: The dotted name of a custom generator's class.
        still: Fuse each source into one image.
        sharpen: Apply the generator to a still's stack.
        keep_fraction: The fraction of the frames to stack for a still, sharpest first.
        compare: Write each input frame beside its result.
        on_verification: A callback that enables a still's split-half check. It receives the first input frame, the
            still (RGB ``(1, 3, H, W)`` in about [0, 1]), the result of the check, and the pixel aspect ratio.
    """

    model: str | None = None
    device: str = "auto"
    tile: int | None = None
    amount: float = 1.0
    stabilization: StabilizationMode = "smooth"
    scale: float | None = None
    network: str | None = None
    still: bool = False
    sharpen: bool = True
    keep_fraction: float = 1.0
    compare: bool = False
    on_verification: Callable[[Frame, Tensor, SplitHalfConsistency, Fraction | None], None] | None = None
    _restorer_cache: dict[str, Restorer] = field(default_factory=dict, init=False)

    def get_restorer(self, source: FrameSource) -> Restorer:
        """Return the restorer for ``source``, loading its model on first use."""
        model = self.model or get_default_model(source.source.is_clip)
        if model not in self._restorer_cache:
            self._restorer_cache[model] = Restorer.load(
                model,
                self.device,
                self.tile,
                self.amount,
                stabilise=self.stabilization,
                scale=self.scale,
                network=self.network,
            )
        return self._restorer_cache[model]

    def __call__(self, source: FrameSource, writer: FrameWriter) -> None:
        restorer = self.get_restorer(source)
        if self.still:
            restore_still(source, restorer, writer, self)
        elif not source.source.is_clip:
            restore_image(source, restorer, writer, self)
        elif restorer.temporal:
            _warn_about_photo_burst(source)
            restore_clip(source, restorer, writer, self)
        else:
            restore_clip_per_frame(source, restorer, writer, self)
