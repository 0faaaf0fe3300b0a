"""Scores single-frame models on seeded 160-pixel crops under the paper's turbulence, with mean tilt removed."""

import argparse

import torch
from hydra import compose, initialize_config_dir

from realatm.restoration.modelfile import load_generator
from realatm.runtime import derive_seed, keep_freed_memory
from realatm.train import CONFIG_DIRECTORY, build_run


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--pairs", type=int, default=2500)
    arguments = parser.parse_args()
    keep_freed_memory()
    data_overrides = [f'data.{key}="{arguments.photographs}"' for key in ("clean", "test")]
    with initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
        overrides = ["experiment=synatm", f"data.test_pairs={arguments.pairs}", "perceptual.patch=8", *data_overrides]
        module, data = build_run(compose("train", overrides))
    pairs = [
        module.add_simulated_inputs(batch, derive_seed("test", index))
        for index, batch in enumerate(data.test_dataloader())
    ]
    for model in arguments.models:
        module.networks.generator = load_generator(model)
        batch_scores = [module.compute_scores(pair["x"], pair["y"]) for pair in pairs]
        print(
            model,
            {
                key: round(float(sum(scores[key] for scores in batch_scores)) / len(batch_scores), 4)
                for key in batch_scores[0]
                if key != "vgg"
            },
        )


if __name__ == "__main__":
    main()
