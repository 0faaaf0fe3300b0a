"""``make check-gpu``: the CUDA tests, the GPU's speed, and the paper's training in fp16, in under ten minutes.

It ends with a summary to paste into an issue. With ``--device cpu`` it runs the same steps at a small size.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch
from measurement import run_probe
from omegaconf import OmegaConf

from realatm.devices import get_driver_version
from realatm.provenance import get_software_versions
from realatm.restoration.modelfile import SHIPPED
from realatm.train import CONFIG_DIRECTORY

BENCHMARK_DIRECTORY = Path(__file__).parent
TRAINING_STEP_COUNT = 200
SMALL_RUN_OVERRIDES = ["data.batch=2", "data.crop=48", "data.workers=0"]
FIGURE_PATTERNS = (
    r"^\d+ (?:passed|failed|skipped|errors?)\b[\w ,]*(?= in \d)",  # pytest's totals
    r"^(?:FAILED|ERROR) tests/[\w/.]+(?:::\w+)?",
    r"^\| (?!---)[^/\n]*(?:frames/s[^/\n]*)? \|$",  # a row of speed.py's table
    r"At \S+ s per iteration",
    r"Test PSNR \S+ to \S+ dB",
    r"\S+ became \S+ at iteration \d+",
    r"\b[A-Z]\w*(?:Error|Exception)(?=: )",  # only the type, since a message may contain a path
)
"""The parts of a step's output that the summary quotes. None of them can contain an absolute path."""


class CheckResult(NamedTuple):
    """The outcome of one step. ``figures`` are the lines that the summary lists under ``title``."""

    title: str
    has_passed: bool
    seconds: float
    figures: list[str]


def extract_figures(output: str) -> list[str]:
    """Return the distinct parts of a step's ``output`` that match ``FIGURE_PATTERNS``, in order."""
    return list(dict.fromkeys(re.findall("|".join(FIGURE_PATTERNS), output, re.MULTILINE)))


def run_check(title: str, *command: object) -> CheckResult:
    """Run Python with the arguments ``command``, print its output under ``title``, and return the step's result."""
    print(f"\n## {title}", flush=True)
    start_time, lines = time.perf_counter(), []
    with subprocess.Popen(
        [sys.executable, "-u", *map(str, command)],
        cwd=BENCHMARK_DIRECTORY.parent,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    return CheckResult(title, not process.returncode, time.perf_counter() - start_time, extract_figures("".join(lines)))


def benchmark_training(overrides: list[str]) -> CheckResult:
    """Return the time per step of ``experiment=realatm`` with ``overrides``, and the projected time of a full run."""
    title, start_time = "The paper's training, on one device", time.perf_counter()
    print(f"\n## {title}", flush=True)
    schedule = OmegaConf.load(CONFIG_DIRECTORY / "schedule" / "cosine.yaml")
    try:
        measurement = run_probe("training", "experiment=realatm", *overrides)
    except SystemExit as failure:  # its code is the probe's stderr
        print(failure.code)
        return CheckResult(title, False, time.perf_counter() - start_time, extract_figures(str(failure.code)))
    hours = measurement["seconds"] * schedule.epochs * schedule.iterations / 3600
    figures = [
        f"{measurement['seconds']:.3f} s a step and {measurement['megabytes']:.0f} MB",
        f"At that speed, {schedule.epochs} epochs of {schedule.iterations} steps would take {hours:.1f} hours",
    ]
    return CheckResult(title, True, measurement["wall"], figures)


def describe_environment() -> list[str]:
    """Return lines with the software versions, the operating system, and each GPU's name, capability and memory."""
    versions = get_software_versions() | {"lightning": version("lightning"), "CUDA": torch.version.cuda}
    versions |= {"cuDNN": torch.backends.cudnn.version(), "driver": get_driver_version()}
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() * torch.cuda.is_available()))
    gpu_lines = [
        f"GPU {index}: {gpu.name}, compute capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
        for index, gpu in enumerate(gpus)
    ]
    return [
        ", ".join(f"{name} {value}" for name, value in versions.items() if value),
        f"{platform.system()} {platform.machine()}, {os.process_cpu_count()} CPU cores",
        *(gpu_lines or ["No GPU"]),
    ]


def format_summary(device: str, results: list[CheckResult]) -> str:
    """Return a Markdown code block with the environment and ``results``, without paths, user names or host names."""
    lines = [f"realatm check-gpu on {device}", *describe_environment()]
    for result in results:
        lines.append(f"{'PASSED' if result.has_passed else 'FAILED'} in {result.seconds:.0f} s: {result.title}")
        lines += [f"  {figure}" for figure in result.figures]
    return "\n".join(["```", *lines, "```"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--footage", type=Path, help="a 1080p clip, instead of a simulated one")
    arguments = parser.parse_args()
    device = os.environ["BENCH_DEVICE"] = arguments.device
    uses_gpu = device == "cuda"
    if uses_gpu and not torch.cuda.is_available():
        sys.exit("--device is cuda, but CUDA is unavailable; check the driver, or pass ARGS='--device cpu'")
    results = [run_check("Tests", "-m", "pytest", "--quiet", "-m", "cuda")]
    section_options = ["--only", "large" if uses_gpu else "interfaces"]
    clip_options = ["--footage", arguments.footage.resolve()] if arguments.footage else []
    results.append(
        run_check("Speed", BENCHMARK_DIRECTORY / "speed.py", "--device", device, *section_options, *clip_options)
    )

    size_overrides = (
        [f"schedule.iterations={TRAINING_STEP_COUNT}"] if uses_gpu else ["schedule.iterations=6", *SMALL_RUN_OVERRIDES]
    )
    if not uses_gpu or torch.cuda.device_count() > 1:
        with tempfile.TemporaryDirectory() as temporary_directory:
            short_run_overrides = ["schedule.epochs=1", "data.validation_pairs=4", "data.test_pairs=4", "logger=csv"]
            path_overrides = [f'out="{temporary_directory}/run"', f'perceptual.weights="{SHIPPED / "vgg.safetensors"}"']
            cpu_overrides = [] if uses_gpu else ["trainer.accelerator=cpu", "trainer.precision=32"]
            all_overrides = (
                "experiment=realatm",
                "trainer=rtx8000x2",
                *size_overrides,
                *short_run_overrides,
                *path_overrides,
                *cpu_overrides,
            )
            results.append(run_check("The paper's training, on two devices", "-m", "src.train", *all_overrides))
    results.append(benchmark_training([*size_overrides, *["trainer.precision=16-mixed"] * uses_gpu]))
    print(f"\n## Summary, to paste into an issue\n\n{format_summary(device, results)}")
    sys.exit(not all(result.has_passed for result in results))


if __name__ == "__main__":
    main()
