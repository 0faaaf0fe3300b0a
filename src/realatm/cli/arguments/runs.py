"""The options of the subcommands that report on training runs."""

from pathlib import Path

from realatm.cli.arguments.commands import SubcommandRegistry, add_wandb_options


def add_commands(registry: SubcommandRegistry) -> None:
    """Register ``rank``, ``curves``, ``dashboard`` and ``tables``."""
    parser = registry.add_command(
        "rank", handler_module="runs", summary="Rank the runs of a finished sweep", example="runs/sweep --by val/psnr"
    )
    parser.add_argument("directory", type=Path)
    help_text = "a logged score, such as real/piqe; min:KEY or max:KEY sets the direction (default: val/ssim)"
    parser.add_argument("--by", default="val/ssim", help=help_text)

    parser = registry.add_command(
        "curves",
        handler_module="runs",
        summary="Plot the dashboard's curves locally",
        example="runs -o curves.png",
        output_help="the plot file",
        default_output="curves.png",
    )
    parser.add_argument("directory", type=Path)

    parser = registry.add_command(
        "dashboard", handler_module="runs", summary="Save the comparison workspace to W&B", example="--entity my-team"
    )
    parser.add_argument("--entity", required=True, help="your W&B user or team")
    parser.add_argument("--project", default="realatm")

    parser = registry.add_command(
        "tables",
        handler_module="runs",
        summary="Print reproduced results next to the paper's tables",
        example="runs/reproduce",
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--format", choices=["text", "markdown", "latex"], default="text", help="(default: text)")
    add_wandb_options(parser)
