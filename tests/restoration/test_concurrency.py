"""Concurrent stages preserve order, bound their buffers and propagate exceptions."""

import threading
import weakref
from functools import partial
from itertools import count, islice

import numpy as np
import pytest

from realatm.restoration.concurrency import fork_items, prefetch_items, run_job_groups


def test_prefetch_preserves_order_and_respects_buffer_size():
    source = count()
    prefetched = prefetch_items(source, 3)
    assert list(islice(prefetched, 5)) == [0, 1, 2, 3, 4]
    prefetched.close()
    assert next(source) <= 5 + 3


def test_prefetch_raises_exception_after_preceding_items():
    prefetched = prefetch_items((1 // divisor for divisor in (1, 1, 0, 1)), 3)
    assert list(islice(prefetched, 2)) == [1, 1]
    with pytest.raises(ZeroDivisionError):
        next(prefetched)


def test_each_job_group_runs_on_its_own_thread():
    def get_index_and_thread(index):
        return index, threading.get_ident()

    groups = ([partial(get_index_and_thread, 3 * group + job) for job in range(3)] for group in range(2))
    indices, thread_ids = zip(*run_job_groups(groups, worker_count=2, max_pending=4), strict=True)
    assert indices == tuple(range(6))
    assert len(set(thread_ids[:3])) == len(set(thread_ids[3:])) == 1 and thread_ids[0] != thread_ids[3]


def test_fork_items_frees_item_once_both_iterators_have_yielded_it():
    leading, trailing = fork_items(np.full(1, index) for index in range(5))
    references = [weakref.ref(item) for item in islice(leading, 3)]
    assert next(trailing)[0] == 0
    assert [reference() is None for reference in references] == [True, False, False]
