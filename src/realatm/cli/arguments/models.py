"""The options of ``adapt``, ``export`` and ``pack``."""

from pathlib import Path

from realatm.cli.arguments.commands import MODEL_HELP, SubcommandRegistry
from realatm.cli.arguments.values import parse_positive_integer

NETWORK_HELP = "the network class of a custom model, as MODULE.CLASS"


def add_commands(registry: SubcommandRegistry) -> None:
    """Register ``adapt``, ``export`` and ``pack``."""
    parser = registry.add_command(
        "adapt",
        handler_module="models",
        summary="Fine-tune a model on unlabelled video or images",
        example="videos -o mine.safetensors --minutes 10",
        output_help="the fine-tuned model file",
        default_output="adapted.safetensors",
    )
    parser.add_argument("input", type=Path)
    parser.add_argument("--minutes", type=float, default=10.0, help="time budget (default: 10)")
    parser.add_argument("--model", help=f"{MODEL_HELP} (default: video for clips, realatm for images)")
    parser.add_argument("--network", metavar="CLASS", help=NETWORK_HELP)

    parser = registry.add_command(
        "export",
        handler_module="models",
        summary="Export a model to ONNX",
        example="--model realatm -o realatm.onnx",
        output_help="the ONNX file",
        default_output="model.onnx",
    )
    parser.add_argument("--model", default="realatm", help=f"{MODEL_HELP} (default: realatm)")
    parser.add_argument("--network", metavar="CLASS", help=NETWORK_HELP)

    parser = registry.add_command(
        "pack",
        handler_module="models",
        summary="Pack training data and VGG weights for an offline host",
        example="--clean photos --real videos -o pack",
        output_help="the output directory",
        default_output="pack",
    )
    parser.add_argument("--clean", type=Path, required=True)
    parser.add_argument("--real", type=Path)
    parser.add_argument("--megabytes", type=parse_positive_integer, default=48, help="maximum total size (default: 48)")
