"""The behavior required of every generator, both the bundled models and user-defined networks."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from custom_networks import IrregularNetwork
from fixtures import (
    ROOT,
    add_turbulence,
    compose_config,
    convert_to_batch,
    get_cli_error,
    load_photo_crop,
    measure_psnr,
    run_cli,
    write_frames,
)

from realatm import InputError, Restorer
from realatm.evaluation.runs import Run
from realatm.networks.serialization import read_model
from realatm.restoration.modelfile import find_model_file
from realatm.tensors import as_array
from realatm.train import build_run, run_training


@pytest.mark.parametrize("model_name", ["synatm", "video"])
def test_thin_strip_has_same_brightness_as_in_full_image(model_name):
    restorer, brightness_errors = Restorer.load(model_name, "cpu"), []
    for photo_name in ("astronaut", "grass", "gravel"):
        image = load_photo_crop(83, 83, photo_name, 20, 60) / 255
        restored = restorer(image)
        for strip in (np.s_[40:43], np.s_[:, 40:43], np.s_[40:43, 40:45]):
            brightness_errors.append(255 * abs(restorer(image[strip]).mean() - restored[strip].mean()))
    assert np.mean(brightness_errors) < 1.5


def test_onnx_export_contains_no_local_paths(tmp_path, model):
    run_cli("export", "--model", model, "-o", tmp_path / "model.onnx")
    onnx_bytes = (tmp_path / "model.onnx").read_bytes()
    for path_fragment in (ROOT, Path(torch.__file__).parent, tmp_path, '.py"'):
        assert str(path_fragment).encode() not in onnx_bytes


def compose_custom_config(tiny_overrides, class_name, *overrides):
    """Return the config of a one-epoch run that trains the class ``class_name`` of ``custom_networks``."""
    base_overrides = [override for override in tiny_overrides if not override.startswith("generator.")]
    return compose_config(
        *base_overrides, f"generator._target_=custom_networks.{class_name}", "schedule.epochs=1", *overrides
    )


def get_active_loss_terms(run_directory):
    """Return the names of the loss terms that had a nonzero gradient for the generator."""
    curves = Run("", run_directory).read_curves()
    return {key.rpartition("/")[2] for key in curves if key.startswith("gradient/") and max(curves[key].values()) > 0}


def test_documented_custom_network_trains_evaluates_and_exports(tiny_overrides, tmp_path, monkeypatch):
    markdown = (ROOT / "docs/networks.md").read_text()
    source, usage = re.findall(r"```python\n(.*?)```", markdown, re.S)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("realatm.metrics.iqa.find_spec", lambda _: None)
    Path("mine.py").write_text(source)
    write_frames(Path("footage"), add_turbulence([load_photo_crop()] * 3))
    command_lines = re.search(r"```sh\n(.*?)```", markdown, re.S)[1].splitlines()
    training_arguments, *cli_commands = (shlex.split(line)[1:] for line in command_lines)
    overrides = [override for override in tiny_overrides if not override.startswith("generator")]
    command = [sys.executable, ROOT / "src/train.py", *training_arguments, *overrides]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert read_model(find_model_file("runs/mine"))[0].arguments == {"width": 24}
    assert get_active_loss_terms(Path("runs/mine")) == {"pixel", "perceptual", "adversarial", "reproduce"}

    assert "--network" in get_cli_error("export", "--model", "runs/mine") and "mine" not in sys.modules
    for arguments in cli_commands:
        run_cli(*arguments)
    assert "mine" in json.loads(Path("report/scores.json").read_text())["summary"] and Path("mine.onnx").exists()
    exec(usage, namespace := {"image": load_photo_crop(75, 99)})
    tiled = Restorer.load("runs/mine", tile=32, network=sys.modules.pop("mine").Residual)(namespace["image"])
    assert measure_psnr(tiled, namespace["restored"]) > 60 > measure_psnr(tiled, namespace["image"])


def test_custom_generator_trains_and_warm_starts_without_tiling(tiny_overrides, tmp_path):
    module = run_training(
        compose_custom_config(tiny_overrides, "IrregularNetwork", "+generator.widths=[6,6]"), tmp_path
    ).lightning_module
    restorer = Restorer.load(tmp_path, "cpu", tile=32, network=IrregularNetwork)
    expected = as_array(module.networks.generator.eval()(convert_to_batch(load_photo_crop())).detach())
    assert measure_psnr(restorer(load_photo_crop() / 255), expected.clip(0, 1)) > 80
    assert restorer(load_photo_crop(33, 35)).shape == (33, 35, 3)
    warm_start_config = compose_custom_config(
        tiny_overrides, "IrregularNetwork", "+generator.widths=[6,6]", f"init={tmp_path}"
    )
    initialized = build_run(warm_start_config)[0].networks.generator
    assert torch.equal(initialized.network.up[1].weight, restorer.generator.network.up[1].weight)
    with pytest.raises(InputError, match="matching generator"):
        build_run(compose_custom_config(tiny_overrides, "IrregularNetwork", f"init={tmp_path}"))
    with pytest.raises(InputError, match="do not match the --network class"):
        Restorer.load(tmp_path, network=type("Other", (torch.nn.Identity,), {}))
    assert "custom_networks.IrregularNetwork" in get_cli_error(
        "evaluate", tmp_path, "--model", tmp_path, "--network", "v2.IrregularNetwork"
    )


def test_variational_network_receives_all_loss_terms_on_video(tiny_overrides, tmp_path):
    run_training(
        compose_custom_config(
            tiny_overrides, "VariationalNetwork", "experiment=video", "clips.count=2", "clips.longest=3"
        ),
        tmp_path,
    )
    assert {"kl", "reconstruction", "degradation", "structure"} < get_active_loss_terms(tmp_path)
    restorer = Restorer.load(tmp_path, network="custom_networks.VariationalNetwork")
    assert len(list(restorer.stream([load_photo_crop()] * 2))) == 2


@pytest.mark.parametrize(
    ("class_and_overrides", "message"),
    [
        (["Absent"], "cannot import custom_networks.Absent"),
        (["Pass"], "not a subclass"),
        (["IrregularNetwork", "+generator.wdith=3"], "wdith"),
        (["IrregularNetwork", "data.crop=34"], "multiple of 4"),
        (["VariationalNetwork"], "experiment=video"),
        (
            ["UnpaddedConvolution"],
            r"returned shape \(4, 3, 30, 30\); it must return a tensor of shape \(4, 3, 32, 32\)",
        ),
    ],
)
def test_invalid_custom_network_raises_input_error(tiny_overrides, tmp_path, class_and_overrides, message):
    with pytest.raises(InputError, match=message):
        run_training(compose_custom_config(tiny_overrides, *class_and_overrides), tmp_path)
