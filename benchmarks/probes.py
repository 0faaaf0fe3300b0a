"""Runs one measurement and prints it as JSON. Each needs a separate process, to isolate its peak memory.

Each ``time_*`` function returns a dict with its duration under ``seconds``.
"""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from direct_implementation import use_direct_implementation

from realatm.fusion.constants import FILE_LOOKAHEAD_FRAMES
from realatm.networks.ddf import apply_ddf
from realatm.networks.generator import Generator, GeneratorConfig
from realatm.restoration.modelfile import SHIPPED
from realatm.runtime import keep_freed_memory

DEVICE = os.environ.get("BENCH_DEVICE", "cpu")


def read_synchronized_clock() -> float:
    """Return the performance counter in seconds, after queued CUDA work has finished."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_min_runtime_seconds(function: Callable[[], object], repeat_count: int) -> float:
    """Return the minimum time in seconds of ``repeat_count`` calls of ``function``, after one warm-up call."""
    function()
    durations = []
    for _ in range(repeat_count):
        start_time = read_synchronized_clock()
        function()
        durations.append(read_synchronized_clock() - start_time)
    return min(durations)


def get_peak_memory_megabytes() -> float:
    """Return the peak allocated CUDA memory, or on a CPU the peak resident set size, in megabytes."""
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated() / 1e6
    if (status := Path("/proc/self/status")).exists():  # on Linux, ru_maxrss starts at the parent's peak
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


@torch.inference_mode()
def time_generator() -> dict:
    """Time the paper's generator on one 256×256 frame."""
    generator, y = Generator(GeneratorConfig()), torch.rand(1, 3, 256, 256)
    return {"seconds": measure_min_runtime_seconds(lambda: generator(y), 8)}


def time_ddf_operator() -> dict:
    """Time the DDF operator's forward and backward pass on features ``(4, 64, 160, 160)``."""
    x, spatial_filters, output_gradient = (
        torch.randn(4, c, 160, 160, device=DEVICE).contiguous(memory_format=torch.channels_last) for c in (64, 9, 64)
    )
    inputs = [tensor.requires_grad_() for tensor in (x, spatial_filters, torch.randn(4, 64, 9, device=DEVICE))]
    seconds = measure_min_runtime_seconds(lambda: torch.autograd.grad(apply_ddf(*inputs), inputs, output_gradient), 8)
    return {"seconds": seconds}


def time_simulator(kernel_count: str) -> dict:
    """Time the simulator on a batch ``(16, 3, 160, 160)``, with a PSF basis of ``kernel_count`` kernels."""
    from realatm.optics.simulator import Simulator

    simulate, x = Simulator(kernels=int(kernel_count)), torch.rand(16, 3, 160, 160, device=DEVICE)
    return {
        "seconds": measure_min_runtime_seconds(
            lambda: simulate(x, torch.Generator(DEVICE)), 2 if int(kernel_count) > 16 else 10
        )
    }


def compose_config(*overrides: str) -> Any:
    """Return the Hydra training config with ``overrides``, using the bundled VGG weights for the perceptual loss."""
    from hydra import compose, initialize_config_dir

    from realatm.train import CONFIG_DIRECTORY

    with initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
        return compose("train", [f'perceptual.weights="{SHIPPED / "vgg.safetensors"}"', *overrides])


def time_training_step(*overrides: str) -> dict:
    """Time a Lightning training step on the bundled sample data, with the Hydra ``overrides``.

    The result has the mean ``seconds`` per step after warm-up, and the increase of peak memory in ``megabytes``.
    """
    from lightning import Trainer
    from lightning.pytorch.callbacks import LambdaCallback

    from realatm.train import build_run

    config, end_times = compose_config(*overrides), []
    module, data = build_run(config)
    timer_callback = LambdaCallback(on_train_batch_end=lambda *_: end_times.append(read_synchronized_clock()))
    options = {"precision": config.trainer.precision, "barebones": True, "use_distributed_sampler": False}
    initial_megabytes = get_peak_memory_megabytes()
    Trainer(
        accelerator=DEVICE, devices=1, max_epochs=1, limit_val_batches=0, callbacks=[timer_callback], **options
    ).fit(module, data)
    warm_up_count = len(end_times) // 3
    return {
        "seconds": (end_times[-1] - end_times[warm_up_count]) / (len(end_times) - warm_up_count - 1),
        "megabytes": get_peak_memory_megabytes() - initial_megabytes,
    }


def time_clip_synthesis() -> dict:
    """Time the simulation and fusion of one training clip of the video model, on one thread."""
    import cv2
    import numpy as np
    from hydra.utils import instantiate

    from realatm.data.sample import get_sample_directory
    from realatm.data.scenes import SceneCollection
    from realatm.data.synthesis.fused_clips import CLIP_BATCH_SIZE, FusedClipFactory
    from realatm.media.sources import find_sources

    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    config = compose_config("preset=shipped_video", f"clips.device={DEVICE}")
    factory = FusedClipFactory(instantiate(config.turbulence), instantiate(config.camera), **config.clips)
    scenes, seeds = SceneCollection(find_sources(get_sample_directory() / "clean")), range(8)
    generate_clips = partial(factory.generate_clips, True, scenes, config.data.crop, CLIP_BATCH_SIZE)
    seconds = measure_min_runtime_seconds(lambda: [generate_clips(np.random.default_rng(seed)) for seed in seeds], 1)
    return {"seconds": seconds / len(seeds) / CLIP_BATCH_SIZE}


def time_command(*arguments: str) -> dict:
    """Time the ``realatm`` command with ``arguments``, excluding the import of PyTorch."""
    from realatm.cli import main

    start_time = read_synchronized_clock()
    main([*arguments, "--device", DEVICE])
    return {"seconds": read_synchronized_clock() - start_time}


def time_stream(model: str, clip: str) -> dict:
    """Time ``Restorer.stream`` per frame with ``model``, on the video file ``clip``, which is decoded in advance."""
    from realatm import Restorer
    from realatm.media.sources import find_single_source

    frames, restorer = (
        [frame.pixels for frame in find_single_source(Path(clip)).read_frames()],
        Restorer.load(model, DEVICE),
    )
    return {
        "seconds": measure_min_runtime_seconds(lambda: list(restorer.stream(frames, prefetch=True, live=False)), 1)
        / len(frames)
    }


def time_steady_state_stream(model: str, clip: str) -> dict:
    """Time ``Restorer.stream`` per frame with ``model``, on the first 450 frames of the video file ``clip``.

    The first third of the frames and the last ``FILE_LOOKAHEAD_FRAMES`` are excluded from the mean.
    """
    from realatm import Restorer
    from realatm.media.sources import find_single_source

    frames = [frame.pixels for frame in islice(find_single_source(Path(clip)).read_frames(), 450)]
    end_times = [time.perf_counter() for _ in Restorer.load(model, DEVICE).stream(frames, prefetch=True, live=False)]
    end_times = end_times[len(end_times) // 3 : -FILE_LOOKAHEAD_FRAMES]  # the last frames have been fused already
    return {"seconds": (end_times[-1] - end_times[0]) / (len(end_times) - 1)}


PROBES: dict[str, Callable[..., dict]] = {
    "generator": time_generator,
    "ddf": time_ddf_operator,
    "simulator": time_simulator,
    "training": time_training_step,
    "clip": time_clip_synthesis,
    "command": time_command,
    "stream": time_stream,
    "steady_state": time_steady_state_stream,
}

if __name__ == "__main__":
    implementation, name, *arguments = sys.argv[1:]
    keep_freed_memory()  # both implementations get the same allocator
    with use_direct_implementation() if implementation == "direct" else nullcontext():
        measurement = PROBES[name](*arguments)
    print(json.dumps({"megabytes": get_peak_memory_megabytes()} | measurement))
