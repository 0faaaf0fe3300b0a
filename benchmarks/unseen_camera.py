"""Measures the full-reference gain of ``realatm adapt`` on a simulated camera outside the training distribution.

``adapt`` receives only degraded training scenes. Held-out scenes with ground truth score the result.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from realatm.cli import main as run_cli
from realatm.data.crops import sample_random_crop
from realatm.media.frame import Frame, from_float, to_float
from realatm.media.image.formats import write_image
from realatm.media.sources import find_sources
from realatm.optics.camera import Camera
from realatm.optics.simulator import Simulator
from realatm.tensors import as_array, as_batch

UNSEEN_CAMERA = Camera(blur=(1.1, 1.1), noise=(5.0, 5.0), compressed=1.0, quality=(80.0, 80.0))


def write_degraded_dataset(
    clean_directory: Path, directory: Path, scene_count: int, frame_count: int, with_ground_truth: bool
) -> None:
    """Degrade ``scene_count`` photographs into ``directory/turb``, and write ``gt/`` too if ``with_ground_truth``.

    Each scene is a directory of ``frame_count`` frames, or one image if ``frame_count`` is 1.
    """
    simulator = Simulator(remove_mean_tilt=frame_count == 1, correlation=(0.3, 0.3))
    for seed, source in enumerate(find_sources(clean_directory)[:scene_count], 10_000 * with_ground_truth):
        (pixels,) = sample_random_crop([next(source.read_frames()).pixels], 192, np.random.default_rng(seed))
        degraded_frames = simulator.stream(
            [as_batch(to_float(pixels))] * frame_count, torch.Generator().manual_seed(seed)
        )
        images_by_path = {Path(f"gt/{seed}.png"): pixels} if with_ground_truth else {}
        for frame_index, degraded in enumerate(degraded_frames):
            y = from_float(as_array(UNSEEN_CAMERA.apply_sensor_model(degraded.y, seed, frame_index)))
            images_by_path[Path(f"turb/{seed}.png" if frame_count == 1 else f"turb/{seed}/{frame_index:02}.png")] = y
        for name, image in images_by_path.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            write_image(directory / name, Frame(image))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clean", type=Path, help="training photographs")
    parser.add_argument("test", type=Path, help="held-out photographs")
    parser.add_argument("output", type=Path)
    parser.add_argument("--adapt", metavar="MODEL", default="video")
    parser.add_argument("--minutes", default="10")
    arguments = parser.parse_args()
    directory, uses_clips = arguments.output, arguments.adapt == "video"
    for name, source, scene_count in (("footage", arguments.clean, 60), ("test", arguments.test, 30)):
        if not (directory / name).exists():
            write_degraded_dataset(
                source,
                directory / name,
                scene_count // 4 if uses_clips else scene_count,
                24 if uses_clips else 1,
                name == "test",
            )
    models = {"before": arguments.adapt, "adapted": directory / "adapted.safetensors"}
    options = ["--model", arguments.adapt, "--minutes", arguments.minutes, "--overwrite"]
    run_cli(["adapt", str(directory / "footage"), "-o", str(models["adapted"]), *options])
    model_options = [f"--model={name}={model}" for name, model in models.items()]
    run_cli(["evaluate", str(directory / "test"), *model_options, "-o", str(directory / "report"), "--overwrite"])


if __name__ == "__main__":
    main()
