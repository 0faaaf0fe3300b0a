"""Runs functions as CUDA graphs, which avoids the launch overhead that dominates the run time of small kernels."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from functools import lru_cache, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_iter, tree_map_only

log = logging.getLogger(__name__)
WARM_UP_CALL_COUNT = 5  # eager calls, in which cuDNN selects algorithms, kernels compile and Adam creates state
CONSTANT_CACHE_SIZE = 256  # the number of tensors that cache_constant_tensor caches per function
_CAPTURE_LOCK = threading.Lock()  # a capture starts by synchronizing the device, which invalidates other captures
_CAPTURED_CONSTANTS: dict[int, Tensor] = {}  # keeps the tensors alive, since a graph stores only their addresses


def cache_constant_tensor[**P](factory: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Return a wrapper of ``factory`` that caches its tensors, since a CUDA graph cannot copy from the host.

    Callers must not modify the cached tensors.
    """
    cached_factory: Any = lru_cache(CONSTANT_CACHE_SIZE)(torch.inference_mode(False)(factory))  # usable in training

    @wraps(factory)
    def get_tensor(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        """Return the cached tensor for the arguments, and retain it permanently if a graph is being captured."""
        tensor = cached_factory(*args, **kwargs)
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            _CAPTURED_CONSTANTS[id(tensor)] = tensor
        return tensor

    return get_tensor


def _list_tensors(tree: Any) -> list[Tensor]:
    """Return the tensors among the leaves of the pytree ``tree``, in order."""
    return [leaf for leaf in tree_iter(tree) if isinstance(leaf, Tensor)]


def _clone_tensors(tree: Any) -> Any:
    """Return a copy of the pytree ``tree`` in which each tensor is cloned."""
    return tree_map_only(Tensor, Tensor.clone, tree)


def _make_cache_key(args: tuple[Any, ...]) -> Hashable:
    """Return the key of the graph for ``args``: its pytree structure, tensor shapes and non-tensor leaves."""
    leaves, structure = tree_flatten(args)
    return structure, *(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves)


class _CapturedGraph(NamedTuple):
    """A CUDA graph, and the tensors that each replay reads and writes."""

    graph: torch.cuda.CUDAGraph
    static_inputs: list[Tensor]
    static_outputs: Any


class CudaGraphRunner[R]:
    """Calls ``function`` through a CUDA graph if its first tensor argument is on a GPU, and directly otherwise.

    ``function`` must not synchronize with the GPU. Its arguments and results are pytrees of tensors and hashable
    values. A graph is captured for each combination of shapes and values that occurs more than ``WARM_UP_CALL_COUNT``
    times.
    """

    def __init__(self, function: Callable[..., R]) -> None:
        self.function = function
        self.graphs: dict[Hashable, _CapturedGraph] = {}
        self._call_counts = Counter[Hashable]()
        self._stream: torch.cuda.Stream | None = None
        self._capture_failed = False

    def _run_eagerly(self, args: tuple[Any, ...]) -> R:
        """Return ``function(*args)``, computed without a graph on the CUDA stream that later captures the graph.

        autograd and cuBLAS keep state for each stream, so the warm-up calls must use that stream.
        """
        stream = self._stream = self._stream or torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            outputs = self.function(*args)
        torch.cuda.current_stream().wait_stream(stream)
        # The capture stream could reuse the memory of ``outputs`` while another thread's kernels still read it.
        return _clone_tensors(outputs)

    def _capture_graph(self, args: tuple[Any, ...]) -> _CapturedGraph:
        """Capture ``function`` on clones of ``args``, which become the static inputs of the returned graph."""
        graph, args = torch.cuda.CUDAGraph(), _clone_tensors(args)
        # Outputs are cloned right after a replay, so all graphs can share one memory pool.
        pool = next((other.graph.pool() for other in self.graphs.values()), None)
        # With thread_local, other threads can use CUDA during the capture.
        capture = torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local")
        with torch.cuda.stream(self._stream), capture:  # resets the current stream even if the capture fails
            outputs = self.function(*args)
        return _CapturedGraph(graph, _list_tensors(args), outputs)

    def __call__(self, *args: Any) -> R:
        """Return ``function(*args)``, by replaying its graph once the warm-up calls for these arguments are done."""
        first_tensor = next(leaf for leaf in tree_iter(args) if isinstance(leaf, Tensor))
        if self._capture_failed or not first_tensor.is_cuda:
            return self.function(*args)
        key = _make_cache_key(args)
        with _CAPTURE_LOCK, torch.cuda.device(first_tensor.device):
            if key not in self.graphs:
                thread_key = key, threading.get_ident()  # each thread initializes its own cuBLAS handle
                self._call_counts[thread_key] += 1
                if self._call_counts[thread_key] <= WARM_UP_CALL_COUNT:
                    return self._run_eagerly(args)
                try:
                    self.graphs[key] = self._capture_graph(args)
                except RuntimeError as error:  # out of memory, or a library kernel that does not support capture
                    self._capture_failed = True
                    cause = str(error).strip().partition("\n")[0]
                    log.warning("No CUDA graph could be captured (%s); using slower eager execution", cause)
                    return self._run_eagerly(args)
            graph, static_inputs, static_outputs = self.graphs[key]
            for destination, source in zip(static_inputs, _list_tensors(args), strict=True):
                destination.copy_(source)
            graph.replay()
            return _clone_tensors(static_outputs)
