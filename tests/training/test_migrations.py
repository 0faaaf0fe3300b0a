"""Stored formats: run directories, users' configs and model file headers of earlier releases keep working."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import fields

import pytest
import torch
import yaml
from fixtures import ROOT, compose_config, get_cli_error, load_photo_crop, run_cli, write_frames
from safetensors.torch import load_file

from realatm import InputError
from realatm.networks.serialization import ARCHITECTURE_CLASSES
from realatm.run_format import RUN_FORMAT
from realatm.train import CONFIG_DIRECTORY, run_training
from realatm.training.builder import build_run
from realatm.training.migrations import MIGRATIONS, AddKey, MoveTarget, RenameKey, migrate_config, migrate_settings
from realatm.training.recipe import RECIPE_GROUPS, Recipe

FORMAT_1_RUN = ROOT / "tests" / "formats" / "run_1"
"""Written by commit 92f5051 with ``FORMAT_1_OVERRIDES``, and stopped by SIGTERM after 4 of its 9 iterations."""
FORMAT_1_OVERRIDES = [
    *("generator=compact", "generator.encoder=4", "generator.decoder=2", "generator.trunk=8", "generator.tail=4"),
    *("generator.blocks=1", "discriminator.width=2", "reproducer.width=2", "logger=csv", "trainer.accelerator=cpu"),
    *("data.clean=clean", "data.real=real", "data.crop=32", "data.batch=2", "data.workers=0"),
    *("data.validation_pairs=2", "data.test_pairs=2", "schedule.epochs=3", "schedule.iterations=3"),
    "trainer.log_every_n_steps=1",
]
FORMAT_1_TARGETS = {
    "data": "realatm.data.module.DataSettings",
    "generator": "realatm.networks.generator.Architecture",
    "discriminator": "realatm.networks.discriminator.DiscriminatorPair",
    "reproducer": "realatm.networks.reproducer.Reproducer",
    "camera": "realatm.optics.camera.Camera",
    "turbulence": "realatm.optics.simulator.Simulator",
    "loss": "realatm.training.losses.LossWeights",
    "perceptual": "realatm.training.perceptual.Perceptual",
    "schedule": "realatm.training.schedule.Cosine",
    "distillation": "realatm.data.distillation.Distillation",
}
MODEL_FILE_FIELDS = {
    "paper": "encoder decoder latent trunk tail blocks stride temporal",
    "pyramid": "widths blocks latent temporal",
    "own": "name arguments temporal",
    "loss": "adversarial reproduce_teacher vae degradation reproduce_student perceptual_scale kl_scale "
    "degradation_scale balance structure dropout stretch identity distillation",
    "turbulence": "strength preset remove_mean_tilt correlation tilt_scale kernels span",
    "camera": "grey hazy blur noise sharpen compressed quality radius",
    "schedule": "epochs iterations rate final_rate warmup orthogonal discriminator_factor",
}


def write_training_data(directory):
    for domain, names in (("clean", ["astronaut", "camera", "coffee"]), ("real", ["chelsea", "rocket"])):
        for name in names:
            write_frames(directory / domain, [load_photo_crop(96, 96, name)], f"{name}.png")


def load_flat_weights(run_directory):
    tensors = load_file(run_directory / "model.safetensors")
    return torch.cat([tensors[key].flatten() for key in sorted(tensors) if key.startswith("generator.")])


def test_format_1_run_resumes_to_weights_of_uninterrupted_run(tmp_path, monkeypatch):
    write_training_data(tmp_path)
    run_directory = shutil.copytree(FORMAT_1_RUN, tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    command = [sys.executable, ROOT / "src" / "train.py", *FORMAT_1_OVERRIDES, "out=run"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr
    record = json.loads((run_directory / "run.json").read_text())
    assert (record["format"], record["status"]) == (RUN_FORMAT, "finished")
    assert [start["iteration"] for start in record["starts"]] == [0, 4]
    assert yaml.safe_load((run_directory / "config.yaml").read_text())["loss"]["identity"] == 0

    run_training(compose_config(*FORMAT_1_OVERRIDES), tmp_path / "uninterrupted")
    stopped, resumed, expected = map(load_flat_weights, (FORMAT_1_RUN, run_directory, tmp_path / "uninterrupted"))
    # The first 4 iterations ran on another CPU and with other operators, so the weights agree only to rounding.
    assert (resumed - expected).norm() < 0.01 * (stopped - expected).norm()


def test_rank_lists_no_difference_between_equal_settings_in_two_formats(tmp_path, capsys):
    for name in ("old", "new"):
        run_directory = shutil.copytree(FORMAT_1_RUN, tmp_path / name)
        (run_directory / "scores.json").write_text('{"test/psnr": 20, "val/ssim": 0.5}')
    current_settings = migrate_settings(yaml.safe_load((run_directory / "config.yaml").read_text()))
    (run_directory / "config.yaml").write_text(yaml.safe_dump(current_settings))
    (run_directory / "run.json").write_text(json.dumps({"format": RUN_FORMAT}))
    run_cli("rank", tmp_path)
    output = capsys.readouterr().out
    assert "old" in output and "new" in output and "None" not in output


@pytest.mark.parametrize(
    ("record", "message"),
    [(json.dumps({"format": RUN_FORMAT + 1}), "upgrade realatm"), ('{"format": ', "not a valid run record")],
    ids=["newer", "corrupt"],
)
def test_every_reader_rejects_newer_or_corrupt_run_record(tmp_path, record, message):
    run_directory = shutil.copytree(FORMAT_1_RUN, tmp_path / "synatm")
    (run_directory / "run.json").write_text(record)
    image_path = write_frames(tmp_path / "images", [load_photo_crop()]) / "frame0.png"
    assert message in get_cli_error("rank", tmp_path)
    assert message in get_cli_error("curves", tmp_path, "-o", tmp_path / "curves.png")
    assert message in get_cli_error("tables", tmp_path)
    assert message in get_cli_error("restore", image_path, "--model", run_directory)
    with pytest.raises(InputError, match=message):
        run_training(compose_config(*FORMAT_1_OVERRIDES), run_directory)
    assert (run_directory / "run.json").read_text() == record


def test_overrides_with_format_1_targets_migrate_to_current_config():
    overrides = [f"{group}._target_={target}" for group, target in FORMAT_1_TARGETS.items()]
    assert migrate_config(compose_config(*overrides)) == migrate_config(compose_config())
    video_config = compose_config("experiment=video", "generator._target_=realatm.networks.pyramid.Levels")
    assert migrate_config(video_config) == migrate_config(compose_config("experiment=video"))


def test_config_is_migrated_before_its_classes_are_instantiated(tiny_overrides, monkeypatch):
    target = compose_config().loss._target_
    migrations = [MoveTarget("old.Weights", target), RenameKey("loss.old_vae", "vae"), AddKey("loss.balance", 0.5)]
    monkeypatch.setitem(MIGRATIONS, RUN_FORMAT + 1, migrations)
    module, _ = build_run(
        compose_config(*tiny_overrides, "loss._target_=old.Weights", "+loss.old_vae=0.7", "~loss.balance")
    )
    assert (module.loss_weights.vae, module.loss_weights.balance) == (0.7, 0.5)


@pytest.mark.parametrize("experiment", sorted(path.stem for path in CONFIG_DIRECTORY.glob("experiment/*.yaml")))
def test_migration_leaves_the_current_config_unchanged(experiment):
    optimizer = "orthogonal" if experiment == "video" else "adam"  # the migration resolves optimizer=auto
    current_config = compose_config(f"experiment={experiment}", f"optimizer={optimizer}")
    assert migrate_config(current_config) == current_config


def test_migration_table_covers_every_format():
    assert list(MIGRATIONS) == list(range(2, RUN_FORMAT + 1))


def test_nulls_in_stored_recipe_become_defaults():
    recipe = Recipe.from_model_file(FORMAT_1_RUN)
    assert (recipe.loss.identity, recipe.loss.distillation, recipe.schedule.discriminator_factor) == (0, 0, 1)


def test_field_names_stored_in_model_files_are_unchanged():
    """A change here needs a new model file format, and a migration for the existing files."""
    actual = {
        name: {field.name for field in fields(dataclass)}
        for name, dataclass in (ARCHITECTURE_CLASSES | RECIPE_GROUPS).items()
    }
    assert actual == {name: set(field_names.split()) for name, field_names in MODEL_FILE_FIELDS.items()}
    assert Recipe.from_model_file("video").to_dict()["clips"].keys() == {"restraint"}
