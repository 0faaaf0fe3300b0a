"""Subcommand registration, and the options that several subcommands have in common."""

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from pathlib import Path

MODEL_HELP = "synatm, realatm, video, a model file or a run directory"


def add_wandb_options(parser: ArgumentParser) -> None:
    """Add the options that set ``wandb_mode`` (None, ``offline`` or ``online``) and ``wandb_project``."""
    modes = parser.add_mutually_exclusive_group()
    help_text = "also log the results to an offline W&B run"
    modes.add_argument("--wandb", action="store_const", const="offline", dest="wandb_mode", help=help_text)
    help_text = "also upload the results to W&B"
    modes.add_argument("--wandb-online", action="store_const", const="online", dest="wandb_mode", help=help_text)
    parser.add_argument("--wandb-project", default="realatm", metavar="NAME", help="(default: realatm)")


class SubcommandRegistry:
    """Adds subcommands to the root parser."""

    def __init__(self, root_parser: ArgumentParser) -> None:
        self.subparsers = root_parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(
        self,
        name: str,
        *,
        handler_module: str,
        summary: str,
        example: str,
        output_help: str = "",
        default_output: str | None = None,
    ) -> ArgumentParser:
        """Register a subcommand and return its parser.

        Args:
            name: The subcommand's name, which is parsed into the ``command`` attribute.
            handler_module: The module of ``realatm.cli`` that defines ``run_<name>_command``.
            summary: A one-line description for ``--help``.
            example: Example arguments for ``--help``.
            output_help: The help text of ``--output``. If empty, the subcommand has no such option.
            default_output: The default value of ``--output``.
        """
        parser = self.subparsers.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=f"Example:\n  realatm {name} {example}",
            formatter_class=RawDescriptionHelpFormatter,
        )
        parser.set_defaults(command=name, handler_module=handler_module)
        if output_help:
            help_text = f"{output_help} (default: {default_output})" if default_output else output_help
            parser.add_argument("-o", "--output", type=Path, default=default_output, metavar="OUT", help=help_text)
            parser.add_argument("--overwrite", action="store_true", help="replace an existing output")
        if name in ("restore", "ui", "evaluate", "identify", "adapt"):
            parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:N or mps (default: auto-detected)")
        if name in ("evaluate", "identify"):
            help_text = f"{MODEL_HELP}, or LABEL=FILE; repeat to compare models (default: synatm and realatm)"
            parser.add_argument("--model", action="append", dest="models", metavar="MODEL", help=help_text)
        return parser
