"""The import paths that released docs and notebooks use stay valid."""

from pkgutil import resolve_name

import pytest

PUBLIC_FUNCTIONS = [
    "realatm:Restorer.load",
    "realatm:Simulator.stream",
    "realatm:InputError",
    "realatm.cli:main",
    "realatm.data.crops:as_tensor",
    "realatm.data.sample:photograph",
    "realatm.data.sample:sample_folder",
    "realatm.media.frame:from_float",
    "realatm.media.frame:to_float",
    "realatm.media.sources:one_source",
    "realatm.media.sources:Source.frames",
    "realatm.networks:Pass",
    "realatm.optics.psf:psfs",
    "realatm.optics.simulator:Simulator",
    "realatm.runtime:keep_freed_memory",
    "realatm.temporal.fusion:fuse",
    "realatm.tensors:as_array",
    "realatm.tensors:as_batch",
    "realatm.train:main",
]


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_public_function_is_importable(name):
    assert callable(resolve_name(name))


def test_public_constants_are_importable():
    assert (resolve_name("realatm.restoration.modelfile:SHIPPED") / "vgg.safetensors").is_file()
    assert "astronaut" in resolve_name("realatm.data.sample:PHOTOGRAPHS")
