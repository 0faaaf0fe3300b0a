import os

import pytest
import torch
from fixtures import TINY_RUN_OVERRIDES, build_small_generator, load_photo_crop, run_cli
from hypothesis import settings

from realatm.media.frame import Frame
from realatm.media.image.formats import write_image
from realatm.networks.serialization import save_model

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if "cuda" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true", HF_HUB_OFFLINE="1")
    os.environ.update({f"WANDB_{category}_DIR": str(home / category) for category in ("CACHE", "CONFIG", "DATA")})
    os.environ.update(REALATM_CACHE=str(home / "cache"), OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Return the path of an untrained single-frame model that visibly changes its input."""
    path, generator = tmp_path_factory.mktemp("model") / "small.safetensors", build_small_generator()
    save_model(path, generator.architecture, torch.nn.ModuleDict({"generator": generator}))
    return path


@pytest.fixture(scope="session")
def tiny_overrides(tmp_path_factory):
    """Return the overrides for a training run of a few seconds, on paths with characters that Hydra must quote."""
    root = tmp_path_factory.mktemp("data") / "été, a=b"
    for category, names in (("clean", ["astronaut", "camera", "coffee"]), ("real", ["chelsea", "rocket"])):
        (root / category).mkdir(parents=True)
        for name in names:
            write_image(root / category / f"{name}.png", Frame(load_photo_crop(96, 96, name)))
    return [*TINY_RUN_OVERRIDES, f'data.clean="{root / "clean"}"', f'data.real="{root / "real"}"']


@pytest.fixture
def passthrough(model):
    """Return a function that runs ``restore --amount 0`` on a file and returns the output path."""

    def run_passthrough(source, name=None, *options):
        output = ["-o", source.with_name(name)] if name else []
        run_cli("restore", source, *output, "--model", model, "--amount", 0, *options)
        return source.with_name(name) if name else next(source.parent.glob("*_restored*"))

    return run_passthrough
