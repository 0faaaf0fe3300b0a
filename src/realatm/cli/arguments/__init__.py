"""The argument parser of ``realatm``. It imports no heavy library, so that ``--help`` returns immediately."""

from argparse import Action, ArgumentParser
from typing import Any

from realatm.cli.arguments import evaluation, models, restoration, runs
from realatm.cli.arguments.commands import SubcommandRegistry


class _VersionAction(Action):
    """Prints the package version, and imports ``importlib.metadata`` only when ``--version`` is passed."""

    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"realatm {version('realatm')}")
        parser.exit()


def build_parser() -> ArgumentParser:
    """Return the root parser, with all subcommands registered."""
    parser = ArgumentParser(
        prog="realatm",
        description="Removes atmospheric turbulence (heat haze) from images and video.",
        epilog="Example: realatm restore clip.mp4 -o steady.mp4",
    )
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="show the version")
    registry = SubcommandRegistry(parser)
    for module in (restoration, evaluation, models, runs):
        module.add_commands(registry)
    return parser
