"""The ``realatm`` command. Each subcommand's handler module is imported only when that subcommand runs."""

import gc
import logging
import os
import sys
from argparse import Namespace
from importlib import import_module
from types import ModuleType

from realatm.cli.arguments import build_parser
from realatm.cli.interrupts import InterruptHandler
from realatm.errors import InputError, TruncatedRecordingError
from realatm.media.pipes import track_pipe_readers
from realatm.memory import describe_allocation_failure
from realatm.signals import handle_termination_signals, tolerate_closed_terminal

RECORDING_COMMANDS = ("restore", "simulate")
"""Subcommands that finalize their output when a signal interrupts them while they read from a pipe."""


def _import_module_without_gc(name: str) -> ModuleType:
    """Return the module ``name``, imported with garbage collection paused and excluded from later collections.

    PyTorch's objects live until exit, so scanning them only slows startup.
    """
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _run_command(arguments: Namespace, interrupts: InterruptHandler) -> None:
    """Call the subcommand's handler, ``run_<command>_command``, with ``interrupts`` as the signal handler."""
    pipe_readers = interrupts.pipe_readers if arguments.command in RECORDING_COMMANDS else []
    with handle_termination_signals(interrupts), track_pipe_readers(pipe_readers):
        try:
            module = _import_module_without_gc(f"realatm.cli.{arguments.handler_module}")
            getattr(module, f"run_{arguments.command}_command")(arguments)
        except TruncatedRecordingError:
            if not interrupts.signal_numbers:  # a signal usually ends the stream in mid-frame
                raise
    if interrupts.signal_numbers and interrupts.pipe_readers:
        print("realatm: interrupted; the output has the frames received so far", file=sys.stderr)
        sys.exit(interrupts.exit_code)


def _exit_with_message(error: BaseException, interrupts: InterruptHandler) -> None:
    """Exit with one line if ``error`` is an expected failure, and otherwise return."""
    if interrupts.has_aborted:  # a library may have converted KeyboardInterrupt to another exception
        print("realatm: interrupted; no unfinished output was kept", file=sys.stderr)
        sys.exit(interrupts.exit_code)
    if message := describe_allocation_failure(error):
        sys.exit(f"realatm: {message}")
    if isinstance(error, InputError | OSError):
        sys.exit(f"realatm: {' '.join(str(error).splitlines())}")


def main(argv: list[str] | None = None) -> None:
    """Run the subcommand in ``argv`` (default: ``sys.argv[1:]``), and report expected failures in one line."""
    arguments = build_parser().parse_args(argv)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # transparent huge pages reduce PyTorch's page faults
    logging.basicConfig(format="%(message)s")
    interrupts = InterruptHandler()
    with tolerate_closed_terminal():
        try:
            _run_command(arguments, interrupts)
        except BrokenPipeError:  # the reader of the output pipe has closed it
            if interrupts.signal_numbers:
                sys.exit(interrupts.exit_code)
        except BaseException as error:
            _exit_with_message(error, interrupts)
            raise
        finally:
            if "triton" in sys.modules:  # Triton would report each of its frozen objects as a leak at exit
                gc.unfreeze()
