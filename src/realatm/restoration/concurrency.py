"""Iterator and thread utilities that let the stages of a stream run concurrently."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from typing import Any

import torch

MAX_PIXELS_IN_FLIGHT = 40_000_000  # summed over the frames that workers process concurrently
MIN_PIXELS_PER_FUSION_THREAD = 150_000
MAX_TEMPORAL_WORKER_COUNT = 6  # each worker takes memory, and one fusion thread supplies them all


def fork_items[T](items: Iterable[T]) -> tuple[Iterator[T], Iterator[T]]:
    """Return two iterators over ``items``. The second yields only the items that the first has already yielded.

    The second iterator stops when no such item is buffered.
    Unlike ``itertools.tee``, which frees items in blocks of 57, this frees each item once both have yielded it.
    """
    queue = deque[T]()

    def enqueue_item(item: T) -> T:
        queue.append(item)
        return item

    def dequeue_items() -> Iterator[T]:
        while queue:
            yield queue.popleft()

    return map(enqueue_item, items), dequeue_items()


def get_worker_count(device: torch.device, frame_shape: tuple[int, ...], is_temporal: bool) -> int:
    """Return how many frames of ``frame_shape`` ``(H, W, ...)`` to process concurrently on ``device``.

    ``is_temporal`` means that a fusion thread runs concurrently with the workers. The count is 0 on MPS, where PyTorch
    can crash with two threads.
    """
    pixel_count, core_count = frame_shape[0] * frame_shape[1], torch.get_num_threads()
    if is_temporal:
        if pixel_count < MIN_PIXELS_PER_FUSION_THREAD:  # fusion is then the bottleneck, so it gets a dedicated core
            core_count = max(core_count - 1, 1)
        core_count = min(core_count, MAX_TEMPORAL_WORKER_COUNT)
    return min({"cpu": core_count, "cuda": 1}.get(device.type, 0), max(MAX_PIXELS_IN_FLIGHT // pixel_count, 1))


@contextmanager
def limit_fusion_threads(frame_shape: tuple[int, ...], worker_count: int = 0) -> Iterator[None]:
    """Limit PyTorch's thread count within the block, for fusing frames of ``frame_shape`` ``(H, W, ...)``.

    ``worker_count`` is the number of sharpening threads that run concurrently; if it is nonzero, the thread count is
    halved. Each PyTorch thread gets at least ``MIN_PIXELS_PER_FUSION_THREAD`` pixels.
    """
    thread_count = torch.get_num_threads()
    available_count = thread_count // 2 if worker_count else thread_count
    useful_count = frame_shape[0] * frame_shape[1] // MIN_PIXELS_PER_FUSION_THREAD
    torch.set_num_threads(max(min(available_count, useful_count), 1))
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def iterate_with_fusion_threads[T](items: Iterator[T], frame_shape: tuple[int, ...], worker_count: int) -> Iterator[T]:
    """Yield ``items``, computing each under :func:`limit_fusion_threads` with ``frame_shape`` and ``worker_count``."""
    busy_worker_count = 0  # the workers are idle until the first item exists
    while True:
        with limit_fusion_threads(frame_shape, busy_worker_count):
            item = next(items, None)
        if item is None:
            return
        yield item
        busy_worker_count = worker_count


def prefetch_items[T](items: Iterable[T], buffer_size: int) -> Iterator[T]:
    """Yield ``items`` in order, while a background thread reads up to ``buffer_size`` of them in advance."""
    iterator, sentinel = iter(items), object()
    executor = ThreadPoolExecutor(max_workers=1)
    futures = deque[Future[Any]](executor.submit(next, iterator, sentinel) for _ in range(buffer_size))
    try:
        while (item := futures.popleft().result()) is not sentinel:
            futures.append(executor.submit(next, iterator, sentinel))
            yield item
    finally:
        executor.shutdown(cancel_futures=True)


def _disable_intra_op_parallelism() -> None:
    """Make PyTorch run the calling thread's operators on one core."""
    torch.get_num_threads()  # a thread's first call copies the process's setting, which would undo the next line
    torch.set_num_threads(1)


def run_job_groups[R](groups: Iterable[Iterable[Callable[[], R]]], worker_count: int, max_pending: int) -> Iterator[R]:
    """Yield the result of every job in ``groups``, in order. The jobs of one group run sequentially on one worker.

    Each worker uses one core, since small convolutions scale far better across frames than within a frame.

    Args:
        worker_count: The number of threads. With 0, jobs run lazily on the caller's thread.
        max_pending: The maximum number of submitted jobs after the job whose result is being yielded.
    """
    if not worker_count:
        yield from (job() for group in groups for job in group)
        return
    thread_count, futures = torch.get_num_threads(), deque[Future[R]]()
    executors = [ThreadPoolExecutor(1, initializer=_disable_intra_op_parallelism) for _ in range(worker_count)]
    try:
        for group, executor in zip(groups, cycle(executors)):
            for future in map(executor.submit, group):
                futures.append(future)
                if len(futures) > max_pending:
                    yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        for executor in executors:
            executor.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)  # the workers also changed the default for new threads


def map_items_in_order[T, R](function: Callable[[T], R], items: Iterable[T], worker_count: int) -> Iterator[R]:
    """Yield ``function(item)`` for each item in order, on ``worker_count`` threads (0: the calling thread)."""
    return run_job_groups(([partial(function, item)] for item in items), worker_count, max_pending=worker_count)
