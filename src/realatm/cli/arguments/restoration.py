"""The options of ``restore``, ``ui`` and ``simulate``."""

import math
from argparse import ArgumentParser
from pathlib import Path

from realatm.cli.arguments.commands import MODEL_HELP, SubcommandRegistry
from realatm.cli.arguments.models import NETWORK_HELP
from realatm.cli.arguments.values import (
    parse_codec,
    parse_fraction,
    parse_frame_rate,
    parse_port,
    parse_positive_integer,
    parse_rectangle,
    parse_timestamp,
)

MEDIA_OUTPUT_HELP = (
    "an image, a video, - for standard output, or, without a suffix, a directory of PNGs (default: next to the input)"
)


def _add_media_options(parser: ArgumentParser) -> None:
    """Add the input argument, and the encoding and decoding options."""
    parser.add_argument(
        "input", type=Path, help="an image, a video, a directory, a named pipe, or - for standard input"
    )
    parser.add_argument(
        "--codec",
        type=parse_codec,
        choices=["h264", "hevc", "prores", "ffv1"],
        help="(default: the input's codec if it is an editing codec, otherwise usually h264)",
    )
    parser.add_argument(
        "--quality", choices=["low", "medium", "high", "best"], help="of a lossy format (default: high)"
    )
    _add_reading_options(parser)


def _add_reading_options(parser: ArgumentParser) -> None:
    """Add the options that determine how the input's frames and metadata are interpreted."""
    help_text = "frame rate of an input without timestamps (default: 25)"
    parser.add_argument("--fps", type=parse_frame_rate, metavar="RATE", help=help_text)
    parser.add_argument(
        "--bayer",
        type=str.upper,
        choices=["RGGB", "BGGR", "GRBG", "GBRG", "NONE"],
        help="the Bayer pattern of a raw mosaic that is stored as greyscale",
    )
    parser.add_argument(
        "--plane-axis",
        choices=["color", "time"],
        help="what the planes of a FITS cube or TIFF stack represent (default: from its metadata)",
    )
    parser.add_argument("--keep-location", action="store_true", help="copy the recording location to the output")


def _add_model_options(parser: ArgumentParser) -> None:
    parser.add_argument("--model", help=f"{MODEL_HELP} (default: video for clips, realatm for images)")
    parser.add_argument("--network", metavar="MODULE.CLASS", help=NETWORK_HELP)


def _add_restore_command(registry: SubcommandRegistry) -> None:
    parser = registry.add_command(
        "restore",
        handler_module="restoration",
        summary="Restore an image, a video or a directory",
        example="clip.mp4 -o steady.mp4",
        output_help=MEDIA_OUTPUT_HELP,
    )
    _add_media_options(parser)
    _add_model_options(parser)
    parser.add_argument("--still", action="store_true", help="fuse a clip of a static scene into one image")
    parser.add_argument("--stack", action="store_true", help="like --still, but without sharpening")
    help_text = "stack only this percentage of the sharpest frames, such as 30%%"
    parser.add_argument("--keep", type=parse_fraction, metavar="PERCENT", help=help_text)
    help_text = "also write a map of where stills from two disjoint halves of the frames disagree"
    parser.add_argument("--verify", action="store_true", help=help_text)
    parser.add_argument(
        "--stabilise",
        "--stabilize",
        choices=["off", "smooth", "lock"],
        default="smooth",
        help="preserve the camera motion, remove camera shake, or lock the view (default: smooth)",
    )
    parser.add_argument("--scale", type=float, help="downsampling factor for processing a clip (default: measured)")
    help_text = "start time, in seconds or minutes:seconds"
    parser.add_argument("--start", type=parse_timestamp, default=0.0, metavar="TIME", help=help_text)
    help_text = "end time, in the same format"
    parser.add_argument("--end", type=parse_timestamp, default=math.inf, metavar="TIME", help=help_text)
    parser.add_argument("--crop", type=parse_rectangle, metavar="X,Y,W,H", help="restore only this rectangle")
    parser.add_argument("--amount", type=float, default=1.0, help="strength of the effect, 0 to 2 (default: 1)")
    parser.add_argument("--compare", action="store_true", help="write input and output side by side")
    parser.add_argument("--tile", type=int, help="tile size in pixels for large frames; smaller tiles use less memory")
    parser.add_argument("--preview", action="store_true", help="write only an image of one frame at several amounts")
    help_text = "timestamp of the frame for --preview (default: the start time)"
    parser.add_argument("--at", type=parse_timestamp, metavar="TIME", help=help_text)


def _add_ui_command(registry: SubcommandRegistry) -> None:
    parser = registry.add_command(
        "ui", handler_module="ui", summary="Preview and restore in a local web page", example="clip.mp4"
    )
    parser.add_argument("input", type=Path, nargs="?", help="an image, a video or a directory, which is not copied")
    parser.add_argument("--port", type=parse_port, default=0, help="on 127.0.0.1 (default: any free port)")
    parser.add_argument("--no-browser", action="store_true", help="print the URL without opening a browser")
    _add_reading_options(parser)
    _add_model_options(parser)


def _add_simulate_command(registry: SubcommandRegistry) -> None:
    parser = registry.add_command(
        "simulate",
        handler_module="restoration",
        summary="Add turbulence to an image or a clip",
        example="photo.png -o turbulent.mp4 --frames 48",
        output_help=MEDIA_OUTPUT_HELP,
    )
    _add_media_options(parser)
    parser.add_argument("--strength", type=float, default=1.5, help="D/r0 (default: 1.5)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--preset", choices=["p2s", "physical"], default="p2s")
    parser.add_argument("--correlation", type=float, default=0.3, help="between successive frames (default: 0.3)")
    help_text = "generate a clip with this number of frames from an image"
    parser.add_argument("--frames", type=parse_positive_integer, default=1, help=help_text)


def add_commands(registry: SubcommandRegistry) -> None:
    """Register ``restore``, ``ui`` and ``simulate``."""
    _add_restore_command(registry)
    _add_ui_command(registry)
    _add_simulate_command(registry)
