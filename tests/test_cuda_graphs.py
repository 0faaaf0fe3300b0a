"""The parts of the CUDA graph runner that need no GPU."""

from typing import NamedTuple

import torch

from realatm.cuda_graphs import _clone_tensors, _make_cache_key


class State(NamedTuple):
    image: torch.Tensor
    is_key_frame: bool | None


def test_cache_key_depends_on_shapes_names_and_values_but_not_on_tensor_contents():
    def make_key(image, is_key_frame=True, name="x"):
        return _make_cache_key((State(image, is_key_frame), {name: image}))

    zeros = torch.zeros(2)
    assert len({make_key(zeros), make_key(torch.ones(2))}) == 1
    assert len({make_key(zeros), make_key(torch.zeros(3)), make_key(zeros, None), make_key(zeros, name="y")}) == 4


def test_clone_preserves_structure_and_copies_tensors():
    original = State(torch.zeros(2), None)
    clone = _clone_tensors({"state": original})["state"]
    original.image.add_(1)
    assert clone.image.tolist() == [0, 0] and clone.is_key_frame is None
