"""The commands ``realatm restore`` and ``realatm simulate``."""

import sys
from argparse import Namespace
from contextlib import closing
from dataclasses import replace
from itertools import repeat

import torch
from tqdm import tqdm

from realatm.atomic_write import atomic_write, validate_output_path
from realatm.errors import InputError, TruncatedRecordingError
from realatm.media.frame import Frame
from realatm.media.image import formats
from realatm.media.image.metadata.location import remove_frame_location
from realatm.media.pipes import is_pipe
from realatm.media.sources import Source, find_single_source
from realatm.media.video.geotags import LOCATION_DESCRIPTION, is_location_key
from realatm.media.video.writer import OutputSettings
from realatm.pipeline import output_paths
from realatm.pipeline.contact_sheet import PREVIEW_AMOUNTS, render_amounts_sheet, render_verification_sheet
from realatm.pipeline.conversion import Conversion
from realatm.pipeline.frame_writer import FrameWriter
from realatm.pipeline.preview import create_preview
from realatm.pipeline.restore import RestorationJob
from realatm.pipeline.selection import FrameSource, Selection
from realatm.restoration.concurrency import fork_items
from realatm.runtime import derive_seed, keep_freed_memory
from realatm.tensors import as_array, as_batch

MAX_RETAINED_BLOCK_BYTES = 10 << 20
"""Large frames are freed in no fixed order, so retaining their memory for reuse would nearly double the peak."""


class _ProgressDisplay:
    """Shows a progress bar for each clip, and messages between the bars, on stderr: stdout may carry the result."""

    def __init__(self) -> None:
        self.source: Source | None = None
        self.bar: tqdm | None = None

    def update_progress(self, source: Source, completed_count: int, total_count: int | None) -> None:
        """Show ``completed_count`` of ``total_count`` frames (None if unknown). A new ``source`` starts a new bar."""
        if source is not self.source:
            self.close()
            self.source = source
            self.bar = tqdm(desc=source.path.name, total=total_count, unit="frame") if source.is_clip else None
        if self.bar is not None:
            if completed_count < self.bar.n:  # a still makes several passes over its frames
                self.bar.reset()
            self.bar.update(completed_count - self.bar.n)

    def print_message(self, message: str) -> None:
        tqdm.write(message, sys.stderr)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


def parse_reading_options(arguments: Namespace) -> Selection:
    """Return a ``Selection`` of entire sources, with the options that determine how they are decoded."""
    return Selection(frame_rate=arguments.fps, bayer=arguments.bayer, plane_axis=arguments.plane_axis)


def _run_conversion(
    conversion: Conversion, arguments: Namespace, name_tag: str, sources: list[Source] | None = None
) -> None:
    """Run ``conversion`` with a progress display and the output options of ``arguments``, and print the output path.

    ``name_tag``, such as ``restored``, is added to the default output name. ``sources`` replaces those of the input.
    """
    keep_freed_memory(MAX_RETAINED_BLOCK_BYTES)
    with closing(_ProgressDisplay()) as display:
        settings = OutputSettings(arguments.codec, arguments.quality, arguments.keep_location)
        conversion = replace(
            conversion, settings=settings, notify=display.print_message, on_progress=display.update_progress
        )
        output_path = conversion.convert_input(
            arguments.input, arguments.output, arguments.overwrite, name_tag, sources
        )
    if not is_pipe(output_path):
        print(output_path)


def _write_preview(job: RestorationJob, selection: Selection, arguments: Namespace) -> None:
    """Write the contact sheet of ``--preview``: one frame at several amounts."""
    if arguments.stack:
        raise InputError("--preview compares amounts of sharpening, and --stack does not sharpen; use --still")
    source = selection.configure_source(find_single_source(arguments.input))
    output_path = arguments.output or output_paths.get_default_output_path(arguments.input, ".png", "preview")
    if not formats.get_image_format(output_path):
        raise InputError(
            f"--preview writes one image, but --output {output_path} is not an image file; "
            "pass a name such as sheet.png, or omit --output"
        )
    validate_output_path(output_path, list(source.files or [source.path]), arguments.overwrite)
    keep_freed_memory()
    timestamp = selection.start if arguments.at is None else arguments.at
    preview = create_preview(job, FrameSource(source, selection, requires_uniform_size=True), timestamp, frame_count=1)
    sheet = render_amounts_sheet(preview, {*PREVIEW_AMOUNTS, job.amount}, source.info.pixel_aspect_ratio)
    with atomic_write(output_path, arguments.overwrite) as temporary_path:
        formats.write_pages(temporary_path, [sheet], 1, arguments.quality)
    _, has_image_location = remove_frame_location(preview.get_input_frame(preview.selected_index))
    if has_image_location or any(map(is_location_key, source.info.tags)):
        print(
            f"{source.path}: left out of the output: {LOCATION_DESCRIPTION}", file=sys.stderr
        )  # a sheet has no metadata
    print(output_path)


def _write_verified_still(job: RestorationJob, selection: Selection, arguments: Namespace) -> None:
    """Write a still and, in the same directory, the sheet of ``--verify``, even if an input pipe was truncated."""
    source, output_path = selection.configure_source(find_single_source(arguments.input)), arguments.output
    if output_path is None and not is_pipe(arguments.input):
        suffix = output_paths.get_default_suffix(source, True, None)
        output_path = output_paths.get_default_output_path(arguments.input, suffix, "restored")
    if output_path is None or not formats.get_image_format(output_path):
        raise InputError(
            f"--verify writes its sheet beside one image file, but the output is {output_path or 'a pipe'}; "
            "pass a name such as --output still.png"
        )
    sheet_path, sheets = output_path.with_name(f"{output_path.stem}_check.png"), list[Frame]()
    validate_output_path(sheet_path, list(source.files or [source.path]), arguments.overwrite)
    job = replace(job, on_verification=lambda *results: sheets.append(render_verification_sheet(*results)))
    truncation_error = None
    try:
        _run_conversion(Conversion(job, True, selection), arguments, "restored", [source])
    except TruncatedRecordingError as error:
        truncation_error = error
    if sheets:
        with atomic_write(sheet_path, arguments.overwrite) as temporary_path:
            formats.write_pages(temporary_path, sheets, 1, None)
        print(sheet_path)
    if truncation_error:
        raise truncation_error


def run_restore_command(arguments: Namespace) -> None:
    """Run ``realatm restore``: validate the combination of options, then write the result or a preview."""
    is_still = arguments.still or arguments.stack
    if arguments.keep and not is_still:
        raise InputError("--keep applies only to stacked frames; add --still or --stack")
    if arguments.verify and (arguments.preview or not is_still):
        raise InputError("--verify checks a complete still; pass it with --still or --stack, and without --preview")
    if arguments.at is not None and not arguments.preview:
        raise InputError(f"--at {arguments.at:g} sets the timestamp of a preview; add --preview, or use --start")
    job = RestorationJob(
        arguments.model,
        arguments.device,
        arguments.tile,
        arguments.amount,
        arguments.stabilise,
        arguments.scale,
        arguments.network,
        still=is_still,
        keep_fraction=arguments.keep or 1.0,
        sharpen=not arguments.stack,
        compare=arguments.compare,
    )
    selection = replace(parse_reading_options(arguments), start=arguments.start, end=arguments.end, crop=arguments.crop)
    if arguments.preview:
        _write_preview(job, selection, arguments)
    elif arguments.verify:
        _write_verified_still(job, selection, arguments)
    else:
        _run_conversion(Conversion(job, is_still, selection), arguments, "restored")


def run_simulate_command(arguments: Namespace) -> None:
    """Run ``realatm simulate``: add turbulence to the input, which ``--frames`` first repeats into a clip."""
    from realatm.optics.simulator import Simulator

    simulator = Simulator((arguments.strength,) * 2, arguments.preset, correlation=(arguments.correlation,) * 2)
    generator = torch.Generator().manual_seed(derive_seed(arguments.seed))

    def degrade_source(source: FrameSource, writer: FrameWriter) -> None:
        """Write each frame of ``source`` to ``writer``, with simulated turbulence and its original metadata."""
        leading_frames, trailing_frames = fork_items(source)
        results = simulator.stream((as_batch(frame.rgb) for frame in leading_frames), generator)
        writer.write_frames(next(trailing_frames).with_rgb(as_array(result.y)) for result in results)

    selection, sources = parse_reading_options(arguments), None
    if arguments.frames > 1:
        if (image_source := selection.configure_source(find_single_source(arguments.input))).is_clip:
            raise InputError(
                f"--frames {arguments.frames} makes a clip from an image, but {arguments.input} is a clip already; "
                "omit --frames"
            )
        sources = [replace(image_source, files=tuple(repeat(image_source.files[0], arguments.frames)))]
    _run_conversion(Conversion(degrade_source, selection=selection), arguments, "turbulent", sources)
