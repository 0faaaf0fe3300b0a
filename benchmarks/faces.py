"""Generates a gallery and turbulent probe clips for ``realatm identify``, from one image directory per person."""

import argparse
from pathlib import Path

import torch

from realatm.media.image.formats import read_image, write_image
from realatm.media.sources import list_directory
from realatm.optics.camera import Camera
from realatm.optics.simulator import Simulator
from realatm.tensors import as_array, as_batch

GALLERY_IMAGE_COUNT = 3  # per person
PROBE_CLIP_COUNT = 7  # per person
FRAMES_PER_PROBE = 12


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faces", type=Path)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    simulator, generator = Simulator((2.0, 3.0), correlation=(0.3, 0.3)), torch.Generator().manual_seed(0)
    for seed, person_directory in enumerate(filter(Path.is_dir, list_directory(arguments.faces))):
        images = [read_image(path) for path in list_directory(person_directory)]
        frames_by_path = {
            f"gallery/{person_directory.name}/{index}.png": image
            for index, image in enumerate(images[:GALLERY_IMAGE_COUNT])
        }
        for index, image in enumerate(images[-PROBE_CLIP_COUNT:]):
            for frame_index, degraded in enumerate(
                simulator.stream([as_batch(image.rgb)] * FRAMES_PER_PROBE, generator)
            ):
                y = as_array(Camera(noise=(1.0, 1.0)).apply_sensor_model(degraded.y, seed, frame_index))
                frames_by_path[f"probes/{person_directory.name}/{index}/{frame_index:02}.png"] = image.with_rgb(y)
        for relative_path, frame in frames_by_path.items():
            (path := arguments.output / relative_path).parent.mkdir(parents=True, exist_ok=True)
            write_image(path, frame)


if __name__ == "__main__":
    main()
