"""Builders of test images, clips and models, and wrappers of the commands."""

import ctypes
import mmap
import os
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
import torch
from hydra import compose, initialize_config_dir

from realatm.cli import main
from realatm.data.sample import load_photograph
from realatm.media.color import ACCURATE_SCALING_FLAGS, get_packed_pixel_format
from realatm.media.frame import Frame, from_float, to_float
from realatm.media.image.formats import write_image
from realatm.media.sources import find_single_source
from realatm.networks import Generator, GeneratorConfig, UNetConfig, UNetGenerator
from realatm.optics.simulator import Simulator
from realatm.restoration.modelfile import SHIPPED
from realatm.tensors import as_array, as_batch
from realatm.train import CONFIG_DIRECTORY

ROOT = Path(__file__).parents[1]
SHARED_DATA = ROOT.parent / "shared" / "data"
VGG_PATH = str(SHIPPED / "vgg.safetensors")
requires_shared_data = pytest.mark.skipif(not SHARED_DATA.exists(), reason="no reference data")
TINY_RUN_OVERRIDES = [
    *("generator=compact", "generator.trunk=16", "generator.blocks=2", "discriminator.width=2", "logger=csv"),
    *("data.crop=32", "data.batch=2", "data.workers=0", "data.validation_pairs=2", "data.test_pairs=2"),
    *("schedule.epochs=2", "schedule.iterations=3", "trainer.accelerator=cpu", "trainer.log_every_n_steps=1"),
    "validation.frames=0",
    f'perceptual.weights="{VGG_PATH}"',
]


def compose_config(*overrides):
    with initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
        return compose("train", list(overrides))


def run_training_process(*overrides, script=("-m", "src.train")):
    return subprocess.run([sys.executable, *script, *overrides], cwd=ROOT, capture_output=True, text=True, timeout=400)


def run_cli(*arguments):
    main([str(argument) for argument in arguments])


def get_cli_error(*arguments):
    """Run the CLI with ``arguments``, and return the one-line error message that it exits with."""
    with pytest.raises(SystemExit) as exit_info:
        run_cli(*arguments)
    assert isinstance(exit_info.value.code, str) and "\n" not in exit_info.value.code
    return exit_info.value.code


def build_small_generator(**config_overrides):
    torch.manual_seed(0)
    generator = Generator(
        GeneratorConfig(**{"encoder": 8, "decoder": 4, "trunk": 16, "tail": 8, "stride": 2} | config_overrides)
    )
    with torch.no_grad():
        generator.tail[-1].weight.mul_(8)
    return generator.eval()


def build_small_unet():
    torch.manual_seed(0)
    generator = UNetGenerator(UNetConfig((8, 8, 8), (1, 1, 1), 2))
    with torch.no_grad():
        generator.up[0].weight.mul_(50)
    return generator.eval()


def load_photo_crop(height=64, width=96, name="astronaut", top=80, left=160):
    return load_photograph(name)[top : top + height, left : left + width].copy()


def convert_to_batch(pixels):
    return as_batch(to_float(pixels))


def add_turbulence(frames, strength=1.5, seed=0, correlation=0.3):
    simulator = Simulator(strength, correlation=correlation)
    degraded_frames = simulator.stream(map(convert_to_batch, frames), torch.Generator().manual_seed(seed))
    return [from_float(as_array(degraded.y)) for degraded in degraded_frames]


def add_water_distortion(scene, frame_count):
    """Return ``frame_count`` frames of ``scene``, warped by slow sinusoidal waves of several pixels."""
    y, x = np.mgrid[: scene.shape[0], : scene.shape[1]].astype("f4")
    frames = []
    for t in range(frame_count):
        dx = 2 * np.sin(x / 14 - t / 2.6) + 1.5 * np.sin((x + y) / 25 + t / 1.9)
        dy = 2 * np.sin(y / 17 + t / 3.8) + 1.5 * np.sin((x - y) / 21 - t / 2.2)
        frames.append(cv2.remap(scene, x + dx, y + dy, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT))
    return frames


def measure_psnr(a, b):
    return -10 * np.log10(np.mean((to_float(np.atleast_3d(a)) - to_float(np.atleast_3d(b))) ** 2) + 1e-12)


def read_all_frames(path):
    return list(find_single_source(path).read_frames())


def write_frames(directory, frames, pattern="frame{}.png"):
    directory.mkdir(parents=True, exist_ok=True)
    for index, pixels in enumerate(frames):
        write_image(directory / pattern.format(index), Frame(pixels))
    return directory


def write_clip(
    path,
    frames=None,
    codec="libx264",
    pixel_format="yuv420p",
    frame_rate=25,
    timestamps_ms=None,
    audio_codec=None,
    **codec_attributes,
):
    """Encode ``frames`` to ``path`` with PyAV, and return ``path``.

    ``codec_attributes`` are set on the codec context, except for ``options`` (of the container), ``metadata``,
    ``encoder`` (its options), ``layout`` (of the audio) and ``rotation`` (in degrees).
    """
    frames = [load_photo_crop(left=160 + n) for n in range(10)] if frames is None else frames
    with av.open(str(path), "w", container_options=codec_attributes.pop("options", {})) as output:
        output.metadata.update(codec_attributes.pop("metadata", {}))
        stream = output.add_stream(
            codec, frame_rate, ({"crf": "10"} if codec == "libx264" else {}) | codec_attributes.pop("encoder", {})
        )
        layout = codec_attributes.pop("layout", "mono")
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = *frames[0].shape[:2], pixel_format
        time_base = stream.time_base = context.time_base = (
            Fraction(1, 1000) if timestamps_ms else 1 / Fraction(frame_rate)
        )
        if rotation := codec_attributes.pop("rotation", 0):
            stream.set_display_rotation(rotation)
        for name, value in codec_attributes.items():
            setattr(stream.codec_context, name, value)
        audio_stream = output.add_stream(audio_codec, 48000, layout=layout) if audio_codec else None
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, get_packed_pixel_format(pixels.shape[2], pixels.itemsize == 2))
            frame.colorspace = codec_attributes.get("colorspace", 2)
            frame = frame.reformat(
                format=pixel_format,
                interpolation=ACCURATE_SCALING_FLAGS,
                dst_color_range=codec_attributes.get("color_range", 1),
            )
            frame.pts, frame.time_base = timestamps_ms[index] if timestamps_ms else index, time_base
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
        if audio_stream:  # silence, with a beep from 0.2 s
            time = np.arange(round(48000 * len(frames) / frame_rate)) / 48000
            beep = av.AudioFrame.from_ndarray(
                (np.sin(6000 * time) * (time >= 0.2))[None].astype("f4") / 2, "flt", "mono"
            )
            beep.sample_rate, beep.pts = 48000, 0
            output.mux([*audio_stream.encode(beep), *audio_stream.encode()])
    return path


def copy_between_guard_pages(values):
    """Return a copy of the dense tensor ``values`` that ends at a guard page, so that an overrun segfaults."""
    if os.name != "posix":
        return values
    size = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), dtype=torch.uint8)
    for start in (0, mmap.PAGESIZE + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + start), mmap.PAGESIZE, 0) == 0
    accessible_memory = memory[mmap.PAGESIZE + size - values.nbytes : mmap.PAGESIZE + size].view(values.dtype)
    return accessible_memory.as_strided(values.shape, values.stride()).copy_(values)
