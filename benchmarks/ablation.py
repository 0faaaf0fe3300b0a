"""Ablation of the student's loss terms, scored on real scenes with ground truth.

Each variant fine-tunes the same teacher for the same number of steps on the same simulated crops, once per seed.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from realatm.cli import main as run_cli

PAPER_OVERRIDES = ["experiment=realatm", "loss.reproduce_student=0.25"]
OVERRIDES_BY_VARIANT = {
    "teacher": ["experiment=synatm"],
    "paper": PAPER_OVERRIDES,
    "informed": [*PAPER_OVERRIDES, "reproducer.informed=true"],
    "discriminator_rate": [*PAPER_OVERRIDES, "schedule.discriminator_factor=4"],
    "paper_and_distilled": [*PAPER_OVERRIDES, "loss.distillation=4"],
    "distilled": ["experiment=distilled", "loss.adversarial=0"],
}
COMMON_OVERRIDES = [
    *("preset=shipped", "logger=csv", "loss.adversarial=1e-4", "loss.reproduce_teacher=0.1", "schedule.epochs=1"),
    *("schedule.rate=6e-4", "data.validation_pairs=4", "data.test_pairs=4"),
]
SEEDS = (1, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clean", type=Path, help="training photographs")
    parser.add_argument("real", type=Path, help="real training clips")
    parser.add_argument("test", type=Path, help="held-out real clips with ground truth")
    parser.add_argument("output", type=Path)
    parser.add_argument("--teacher", required=True, help="a model trained on simulated data only")
    parser.add_argument("--targets", default="video", help="the model that generates the distillation targets")
    parser.add_argument("--steps", type=int, default=150)
    arguments = parser.parse_args()
    paths_by_key = {"data.clean": arguments.clean, "data.real": arguments.real}
    paths_by_key |= {"init": arguments.teacher, "distillation.model": arguments.targets}
    models = {}
    for name, variant_overrides in OVERRIDES_BY_VARIANT.items():
        for seed in SEEDS:
            run_directory = models[f"{name}_{seed}"] = arguments.output / f"{name}_{seed}"
            path_overrides = [f'{key}="{value}"' for key, value in (paths_by_key | {"out": run_directory}).items()]
            overrides = [
                *COMMON_OVERRIDES,
                *variant_overrides,
                f"seed={seed}",
                f"schedule.iterations={arguments.steps}",
                *path_overrides,
            ]
            subprocess.run([sys.executable, "-m", "src.train", *overrides], check=True)
    model_options = [f"--model={name}={run_directory}" for name, run_directory in models.items()]
    output_options = ["-o", str(arguments.output / "report"), "--overwrite"]
    run_cli(["evaluate", str(arguments.test), *model_options, "--frames", "16", *output_options])


if __name__ == "__main__":
    main()
