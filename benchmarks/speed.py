"""``make bench``: times the product, and prints a Markdown table. Run it on an idle machine."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from clips import BenchmarkClips
from measurement import print_table_row, run_probe

from realatm.media.sources import find_single_source

REALATM_EXECUTABLE = Path(sys.executable).with_name("realatm")
Row = tuple[str, ...]


def measure_wall_seconds(*arguments: object, repeat_count: int = 3) -> float:
    """Return the median wall time in seconds of the ``realatm`` command with ``arguments``."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        subprocess.run([REALATM_EXECUTABLE, *map(str, arguments)], capture_output=True, check=True)
        durations.append(time.perf_counter() - start_time)
    return float(np.median(durations))


class SpeedBenchmark:
    """Runs the speed measurements, and yields one table row for each.

    ``direct_seconds`` is the CPU time for one 256×256 frame of the paper's generator in ``direct_implementation.py``.
    """

    def __init__(self, clips: BenchmarkClips, direct_seconds: float, uses_gpu: bool) -> None:
        self.clips, self.direct_seconds, self.uses_gpu = clips, direct_seconds, uses_gpu

    def format_row(self, name: str, seconds: float, frame_count: int, megabytes: float) -> Row:
        """Return the cells ``name``, frame rate, time per frame over ``direct_seconds``, and peak memory in MB."""
        return (
            name,
            f"{frame_count / seconds:.3g} frames/s",
            f"{seconds / frame_count / self.direct_seconds:.3g}",
            f"{megabytes:.0f}",
        )

    def time_restore(
        self, name: str, clip: Path, *options: str, output: str = "out.mp4", **probe_options: object
    ) -> Row:
        """Return the row ``name`` for ``realatm restore`` on ``clip`` with ``options``, timed from start to exit.

        ``output`` is the output's name in the clip directory, and ``probe_options`` are passed to ``run_probe``.
        """
        input_argument = "-" if "stdin_path" in probe_options else clip
        measurement = run_probe(
            "command",
            "restore",
            input_argument,
            "-o",
            self.clips.directory / output,
            "--overwrite",
            *options,
            **probe_options,
        )
        return self.format_row(
            name, measurement["wall"], find_single_source(clip).info.frame_count, measurement["megabytes"]
        )

    def time_large_frames(self) -> Iterator[Row]:
        """Yield the rows for restoring 1080p and 4K video."""
        yield self.time_restore("`video`, 1080p", self.clips.large_video_path)
        if self.uses_gpu:
            yield self.time_restore("`video`, 1,800 frames of it", long_clip := self.clips.write_long_1080p_video(1800))
            measurement = run_probe("steady_state", "video", long_clip)
            name = "The same from memory to memory, in steady state"
            yield self.format_row(name, measurement["seconds"], 1, measurement["megabytes"])
        elif hasattr(os, "sched_setaffinity"):
            yield self.time_restore("`video`, 1080p, on one core", self.clips.large_video_path, core_count=1)
        yield self.time_restore("`video`, 24 frames of soft 4K", self.clips.write_soft_4k_video())
        yield self.time_restore("`realatm`, 1080p", self.clips.large_video_path, "--model", "realatm")

    def time_small_frames(self) -> Iterator[Row]:
        """Yield the rows for restoring 1,000 frames of 256×256 pixels."""
        static_clip, panning = (self.clips.write_video(256, 256, 1000, panning=panning) for panning in (False, True))
        yield self.time_restore("`video`, 1,000 frames of 256×256, panning", panning)
        yield self.time_restore("`video`, the same from a tripod", static_clip)
        yield self.time_restore("`realatm`, the same", static_clip, "--model", "realatm")
        yield self.time_restore("`--still`, the same", static_clip, "--still", output="still.png")

    def time_interfaces(self) -> Iterator[Row]:
        """Yield the rows for each input format, the Python API, ``evaluate``, and the command's start-up time."""
        clip = self.clips.write_video(641, 479, 60)
        yield self.time_restore("`video`, 60 frames of 641×479", clip)
        yield self.time_restore("The same in grey", self.clips.write_video(641, 479, 60, channels=1))
        yield self.time_restore(
            "The same as directories of 16-bit PNG", self.clips.write_uint16_directory(641, 479, 60), output="frames"
        )
        y4m_path = self.clips.directory / "stream.y4m"
        subprocess.run(
            [REALATM_EXECUTABLE, "restore", clip, "-o", y4m_path, "--amount", "0"], capture_output=True, check=True
        )
        yield self.time_restore("The same through a pipe", clip, stdin_path=y4m_path)
        measurement = run_probe("stream", "video", clip)
        yield self.format_row(
            "The same through `Restorer.stream`, once loaded", measurement["seconds"], 1, measurement["megabytes"]
        )
        output_options = "-o", self.clips.directory / "report", "--overwrite"
        measurement = run_probe("command", "evaluate", clip, "--model", "video", *output_options)
        yield self.format_row("The same through `evaluate`", measurement["wall"], 60, measurement["megabytes"])
        seconds = measure_wall_seconds("restore", self.clips.image_path, "--overwrite")
        yield "`restore`, one image of 256×256", f"{seconds:.1f} s", "", ""
        yield "`--help`", f"{measure_wall_seconds('--help'):.2f} s", "", ""

    def time_training(self) -> Iterator[Row]:
        """Yield the rows for the DDF operator, the simulator, a training step and the synthesis of a clip."""

        def format_comparison(name: str, product: dict, baseline: dict) -> Row:
            """Return the row ``name`` that compares the ``run_probe`` results ``product`` and ``baseline``."""
            ratio = f"{baseline['seconds'] / product['seconds']:.1f} times the direct implementation's speed"
            return name, f"{1e3 * product['seconds']:.0f} ms, {ratio}", "", f"{product['megabytes']:.0f}"

        yield format_comparison(
            "DDF forward and backward, 4×64×160×160",
            run_probe("ddf"),
            run_probe("ddf", implementation="direct"),
        )
        yield format_comparison(
            "Simulator, 16×160×160", run_probe("simulator", 16), run_probe("simulator", 100, implementation="direct")
        )
        overrides_by_name = {"the paper's config": ["schedule.iterations=30"]}
        if not self.uses_gpu:
            overrides_by_name = {
                "the paper's config at batch 4": ["schedule.iterations=3", "data.batch=4", "data.workers=0"]
            }
        for name, overrides in (overrides_by_name | {"`preset=cpu`": ["preset=cpu", "schedule.iterations=15"]}).items():
            product = run_probe("training", *overrides, *["trainer.precision=16-mixed"] * self.uses_gpu)
            baseline = run_probe(
                "training", *overrides, "turbulence.kernels=100", "graphs=false", implementation="direct"
            )
            yield format_comparison(f"Training step, {name}", product, baseline)
        yield "Making one training clip, on one core", f"{run_probe('clip')['seconds']:.2f} s", "", ""


BENCHMARK_SECTIONS = {
    "large": SpeedBenchmark.time_large_frames,
    "small": SpeedBenchmark.time_small_frames,
    "interfaces": SpeedBenchmark.time_interfaces,
    "training": SpeedBenchmark.time_training,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--footage", type=Path, help="a 1080p clip, instead of a simulated one")
    parser.add_argument("--only", nargs="+", choices=BENCHMARK_SECTIONS, default=list(BENCHMARK_SECTIONS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    direct_seconds = run_probe("generator", implementation="direct")["seconds"]
    os.environ["BENCH_DEVICE"] = arguments.device
    print(f"The direct generator takes {direct_seconds:.3f} s for a frame of 256×256 on this CPU.\n")
    print_table_row("Work", "Speed", "A frame's time, in those of the direct generator", "Peak MB")
    print_table_row(*["---"] * 4)
    with tempfile.TemporaryDirectory() as directory:
        benchmark = SpeedBenchmark(
            BenchmarkClips(Path(directory), arguments.footage), direct_seconds, arguments.device == "cuda"
        )
        for section in arguments.only:
            for row in BENCHMARK_SECTIONS[section](benchmark):
                print_table_row(*row)


if __name__ == "__main__":
    main()
