"""The options of ``evaluate`` and ``identify``."""

from argparse import ArgumentParser
from pathlib import Path

from realatm.cli.arguments.commands import SubcommandRegistry, add_wandb_options
from realatm.cli.arguments.models import NETWORK_HELP
from realatm.cli.arguments.values import parse_positive_integer


def _add_network_option(parser: ArgumentParser) -> None:
    help_text = f"{NETWORK_HELP}; repeatable; pass LABEL=CLASS if the class has moved since training"
    parser.add_argument("--network", action="append", dest="networks", default=[], metavar="CLASS", help=help_text)


def _add_frames_option(parser: ArgumentParser) -> None:
    help_text = "number of frames to restore per clip (default: 64)"
    parser.add_argument("--frames", type=parse_positive_integer, default=64, help=help_text)


def _add_evaluate_command(registry: SubcommandRegistry) -> None:
    parser = registry.add_command(
        "evaluate",
        handler_module="evaluation",
        summary="Compare models on a dataset",
        example="videos --model synatm --model runs/mine -o report",
        output_help="the report directory",
        default_output="report",
    )
    parser.add_argument("data", type=Path)
    help_text = "another method's saved output, with a video, a frame directory or an image per scene; repeatable"
    parser.add_argument("--result", action="append", dest="results", default=[], metavar="NAME=DIR", help=help_text)
    help_text = "also compute this pyiqa metric, such as lpips or niqe; repeatable"
    parser.add_argument("--metric", action="append", dest="metrics", default=[], metavar="NAME", help=help_text)
    _add_frames_option(parser)
    help_text = "number of restored frames to score per clip (default: 4)"
    parser.add_argument("--samples", type=parse_positive_integer, default=4, help=help_text)
    help_text = "when to fit shift, gain and offset to the ground truth before scoring (default: auto)"
    parser.add_argument("--fit", choices=["auto", "always", "never"], default="auto", help=help_text)
    parser.add_argument("--brisque", type=Path, metavar="FILE", help="brisque_svm_weights.pth, instead of a download")
    parser.add_argument("--vgg", action="store_true", help="also compute the VGG distance to the ground truth")
    _add_network_option(parser)
    add_wandb_options(parser)


def _add_identify_command(registry: SubcommandRegistry) -> None:
    parser = registry.add_command(
        "identify",
        handler_module="evaluation",
        summary="Measure top-M identification accuracy",
        example="--gallery people --probes clips -o identification",
        output_help="the results directory",
        default_output="identification",
    )
    parser.add_argument("--gallery", type=Path, help="contains one directory of images per identity")
    parser.add_argument(
        "--probes", type=Path, help="contains one directory of clips per identity, named as in --gallery"
    )
    help_text = "timm/NAME, a Hugging Face model name, or FILE.onnx"
    parser.add_argument("--backbone", default="facebook/dinov2-small", help=help_text)
    _add_frames_option(parser)
    help_text = "number of frames per clip whose embeddings are averaged (default: 8)"
    parser.add_argument("--samples", type=parse_positive_integer, default=8, help=help_text)
    parser.add_argument("--scores", action="append", metavar="[LABEL=]CSV", help="an external system's score matrix")
    parser.add_argument("--distances", action="store_true", help="in --scores, a lower value means more similar")
    _add_network_option(parser)
    add_wandb_options(parser)


def add_commands(registry: SubcommandRegistry) -> None:
    """Register ``evaluate`` and ``identify``."""
    _add_evaluate_command(registry)
    _add_identify_command(registry)
