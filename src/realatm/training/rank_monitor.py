"""Terminates every rank of a distributed run when one of them fails.

An NCCL collective does not detect a failed peer before its 30-minute timeout, and the failed process cannot exit
either, because Lightning's exit hook blocks in ``destroy_process_group``. So the failed rank publishes its error in the
process group's key-value store, and a thread in each rank polls that store and exits without running exit hooks.
"""

import atexit
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Self

import torch.distributed as dist
from lightning import Callback, LightningModule, Trainer

from realatm.errors import InputError
from realatm.training.callbacks.checkpoints import TrainingInterrupted
from realatm.training.divergence import DivergenceError

FAILURE_KEY = "realatm/failure"
"""The key in the process group's store that holds the error message of the first rank to fail."""
POLL_INTERVAL_SECONDS = 0.25
RANK_ZERO_TIMEOUT_SECONDS = 10.0
"""How long the other ranks wait for rank 0 to close its logs. Launchers kill every rank once one has exited."""


def _print_error(message: str) -> None:
    with suppress(OSError):  # the terminal may have been closed
        print(message, file=sys.stderr, flush=True)


class RankMonitor(Callback):
    """Exits this process when any rank fails. It does nothing in a single-process run.

    Use it both as a context manager around one job, and as a callback of that job's trainer.

    Attributes:
        on_abort: Called from the monitor's thread before the process exits, to record the failure.
    """

    def __init__(self) -> None:
        self.on_abort: Callable[[], None] = lambda: None
        self._thread: threading.Thread | None = None
        self._stop_event = threading.Event()

    def __enter__(self) -> Self:
        self._start_polling()  # the later jobs of a sweep inherit the first job's process group
        return self

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._start_polling()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        if self._thread is None and trainer.strategy.launcher is not None:
            # The ranks that this process started are blocked in init_process_group, where no signal handler runs.
            atexit.register(trainer.strategy.launcher.kill, getattr(signal, "SIGKILL", signal.SIGTERM))

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if self._thread is None:
            return
        # All ranks raise DivergenceError at the same step, so they can continue together with the next job of a sweep.
        is_synchronized = error is None or isinstance(error, DivergenceError)
        if is_synchronized:
            dist.barrier()  # rank 0 hosts the store, so it must not exit while another rank still polls
        # An interruption that saved a checkpoint is synchronized across ranks, so it is not a failure.
        if is_synchronized or (isinstance(error, TrainingInterrupted) and error.saved_iteration is not None):
            self._stop_event.set()
        elif error is not None:
            self._publish_failure(error)
        self._thread.join()

    def _start_polling(self) -> None:
        """Start the polling thread, unless it has been started or the process group does not exist yet."""
        if self._thread is None and dist.is_available() and dist.is_initialized():
            assert dist.group.WORLD is not None
            self._store, self._rank = dist.group.WORLD.get_group_store(), dist.get_rank()
            self._thread = threading.Thread(target=self._poll_store, name="rank-monitor", daemon=True)
            self._thread.start()

    def _publish_failure(self, error: BaseException) -> None:
        """Write the first line of ``error`` to the store, and print the traceback of an unexpected exception.

        Nothing is written or printed if another rank failed first, since that failure caused ``error``.
        """
        if isinstance(error, TrainingInterrupted):
            cause = f"received {signal.Signals(error.signal_number).name}"
        else:
            cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        message = f"rank {self._rank} failed: " + cause.partition("\n")[0]
        with suppress(dist.DistError):
            if self._store.compare_set(FAILURE_KEY, "", message).decode() != message:
                return
        if not isinstance(error, InputError | TrainingInterrupted):
            _print_error("".join(traceback.format_exception(error)).rstrip())

    def _poll_store(self) -> None:
        """Abort the process as soon as the store has ``FAILURE_KEY`` or becomes unreachable."""
        while not self._stop_event.wait(POLL_INTERVAL_SECONDS):
            try:
                if self._store.check([FAILURE_KEY]):
                    self._abort_process(self._store.get(FAILURE_KEY).decode())
            except dist.DistError:
                _print_error(f"realatm-train: rank {self._rank} lost its connection to rank 0")
                self._exit_process()

    def _abort_process(self, message: str) -> None:
        """Exit with code 1, after rank 0 has called ``on_abort`` and printed ``message``."""
        try:
            if self._rank == 0:
                self.on_abort()
                time.sleep(4 * POLL_INTERVAL_SECONDS)  # lets the other ranks read the key, and print their traceback
                _print_error(f"realatm-train: {message}")
            else:
                self._wait_for_rank_zero()
        finally:
            self._exit_process()

    def _wait_for_rank_zero(self) -> None:
        """Block until rank 0 exits and its store disconnects, for at most ``RANK_ZERO_TIMEOUT_SECONDS``."""
        deadline = time.monotonic() + RANK_ZERO_TIMEOUT_SECONDS
        with suppress(dist.DistError):
            while time.monotonic() < deadline and self._store.check([FAILURE_KEY]):
                time.sleep(POLL_INTERVAL_SECONDS)

    @staticmethod
    def _exit_process() -> None:
        """Kill the data loader workers, and exit with code 1 without running exit hooks."""
        for data_worker in multiprocessing.active_children():
            data_worker.kill()
        os._exit(1)
