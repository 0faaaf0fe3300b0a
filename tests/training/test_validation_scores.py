"""BRISQUE and PIQE during training, model selection by any score, and the contents of an offline W&B run."""

import json
import math

import pytest
import torch
from fixtures import (
    SHARED_DATA,
    add_turbulence,
    compose_config,
    load_photo_crop,
    read_all_frames,
    requires_shared_data,
    run_cli,
    run_training_process,
    write_frames,
)
from safetensors.torch import load_file
from wandb_fixtures import read_offline_run

from realatm import InputError
from realatm.evaluation import dashboard
from realatm.evaluation.runs import Run
from realatm.train import run_training
from realatm.training.callbacks.previews import LABEL_HEIGHT
from realatm.training.divergence import DivergenceError
from realatm.training.module import RealATM

BRISQUE_PATH = SHARED_DATA / "metrics" / "brisque_svm_weights.pth"


@pytest.fixture(scope="module", autouse=True)
def _empty_pyiqa_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pyiqa.utils.download_util.DEFAULT_CACHE_DIR", str(tmp_path_factory.mktemp("pyiqa")))
        yield


@pytest.fixture(scope="module")
def real_directory(tmp_path_factory):
    """Two clips of different scenes. With ``split_seed=0``, ``a`` is the validation scene."""
    root = tmp_path_factory.mktemp("real")
    for scene_name, photo_name in (("a", "astronaut"), ("b", "coffee")):
        write_frames(root / scene_name, add_turbulence([load_photo_crop(96, 96, photo_name)] * 4))
    return root


@pytest.fixture(scope="module")
def scoring_overrides(tiny_overrides, real_directory):
    return [*tiny_overrides, f"data.real={real_directory}", "validation.frames=4", "schedule.rate=3e-3"]


@pytest.fixture(scope="module")
def scored_run(scoring_overrides, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("scored_run")
    run_training(compose_config(*scoring_overrides, "logger=offline", "best_by=real/piqe"), run_directory)
    return run_directory


def read_curves(run_directory):
    return Run("", run_directory).read_curves()


def read_best_record(run_directory):
    return json.loads((run_directory / "run.json").read_text())["best"]


@requires_shared_data
@pytest.mark.parametrize("overrides", [[], ["callbacks=ema"]], ids=["default", "ema"])
def test_validation_scores_equal_evaluate_scores(scoring_overrides, real_directory, tmp_path, overrides):
    config = compose_config(*scoring_overrides, *overrides, f"validation.brisque={BRISQUE_PATH}")
    run_training(config, tmp_path / "run")
    options = ["--model", f"model={tmp_path / 'run'}", "--brisque", BRISQUE_PATH, "-o", tmp_path / "report"]
    run_cli("evaluate", real_directory / "a", *options)
    summary = json.loads((tmp_path / "report" / "scores.json").read_text())["summary"]
    scores = Run("", tmp_path / "run").read_scores()
    for label, prefix in {"model": "real/", "raw input": "real/input_", "raw + noise": "real/noise_"}.items():
        for name in ("brisque", "piqe"):
            assert scores[prefix + name] == pytest.approx(summary[label][name]["mean"], abs=0.05)
    assert abs(scores["real/brisque"] - scores["real/input_brisque"]) > 0.1


def test_scoring_does_not_change_trained_weights(scoring_overrides, scored_run, tmp_path):
    run_training(compose_config(*scoring_overrides, "validation.frames=0"), tmp_path)
    actual, expected = (load_file(path / "model.safetensors") for path in (scored_run, tmp_path))
    assert all(torch.equal(actual[key], expected[key]) for key in expected)


def test_best_by_selects_lowest_piqe_unless_direction_is_given(scoring_overrides, scored_run, tmp_path):
    run_training(compose_config(*scoring_overrides, "best_by=max:real/piqe"), tmp_path)
    curve = read_curves(scored_run)["real/piqe"]
    assert read_best_record(scored_run)["iteration"] == min(curve, key=curve.get)
    assert read_best_record(tmp_path)["iteration"] == max(curve, key=curve.get) != min(curve, key=curve.get)


def test_offline_run_contains_tables_and_labeled_panels(scored_run):
    run, scores = read_offline_run(scored_run), Run("", scored_run).read_scores()
    assert run.last_values["real/piqe"] == scores["real/piqe"]
    table1, table2 = run.read_table("table1"), run.read_table("table2")
    assert table1["realatm"]["PSNR"] == scores["test/psnr"] and table1["raw input"]["SSIM"] == scores["test/input_ssim"]
    assert {label: row["PIQE"] for label, row in table2.items()} == {
        "raw input": scores["real/input_piqe"],
        "raw + noise": scores["real/noise_piqe"],
        "realatm": scores["real/piqe"],
    }
    panel = run.last_values["panels/real"]
    assert panel["captions"] == ["Iteration 6: real input; real, restored"]
    pixels = read_all_frames(run.files_directory / panel["filenames"][0])[0].pixels
    first_label, second_label = pixels.reshape(2, LABEL_HEIGHT + 32, -1)[:, :LABEL_HEIGHT]
    assert first_label.max() > 200 and (first_label != second_label).any()


def test_offline_run_contains_every_key_of_the_dashboard(scored_run):
    run = read_offline_run(scored_run)
    panels = {section.name: section.panels for section in dashboard.build_workspace("team", "realatm").sections}
    keys = {key for panel in panels["Syn-ATM against Real-ATM"] for key in panel.metrics}
    assert {"real/brisque", "real/piqe", "real/input_piqe", "real/noise_piqe"} <= keys
    keys |= {key for name in dashboard.SECTIONS for panel in panels[name] for key in (panel.x, *panel.y)}
    keys |= {key for panel in panels["Images"] for key in panel.media_keys}
    keys |= {panel.table_name for panel in panels["Tables"]} - set(dashboard.COMMAND_TABLE_KEYS)
    accessors = [column.accessor for column in panels["Loss weights"][0]._to_model().config.columns]
    lambdas = [run.config["loss"][accessor.removeprefix("config:loss.value.")] for accessor in accessors[:5]]
    assert lambdas == [1e-3, 0.5, 0.1, 0.2, 0.25]
    keys |= {accessor.removeprefix("summary:") for accessor in accessors[5:]}
    assert keys <= run.last_values.keys()


@pytest.mark.parametrize(("has_pyiqa", "remedy"), [(True, "validation.brisque"), (False, "[iqa] extra")])
def test_training_continues_with_one_note_without_brisque(
    scoring_overrides, tmp_path, monkeypatch, caplog, has_pyiqa, remedy
):
    if not has_pyiqa:
        monkeypatch.setattr("realatm.metrics.iqa.find_spec", lambda _: None)
    run_training(compose_config(*scoring_overrides), tmp_path)
    (note,) = (message for message in caplog.messages if "BRISQUE" in message)
    curves = read_curves(tmp_path)
    assert remedy in note and math.isnan(curves["real/brisque"][6])
    assert math.isfinite(curves["real/piqe"][6]) == has_pyiqa


def test_temporal_model_is_scored(scoring_overrides, scored_run, tmp_path):
    overrides = [override for override in scoring_overrides if not override.startswith("generator")]
    video_overrides = ["experiment=video", "clips.count=4", "clips.longest=4", "generator.widths=[16,16,16]"]
    run_training(compose_config(*overrides, *video_overrides, "schedule.epochs=1"), tmp_path)
    scores = Run("", tmp_path).read_scores()
    assert scores["real/piqe"] != scores["real/input_piqe"] == Run("", scored_run).read_scores()["real/input_piqe"]


def test_two_ranks_select_best_model_by_piqe(scoring_overrides, tmp_path):
    result = run_training_process(*scoring_overrides, "trainer=ddp", "best_by=real/piqe", f"out={tmp_path}")
    assert result.returncode == 0 and "is created" not in result.stderr, result.stderr
    assert read_best_record(tmp_path)["score"] == min(read_curves(tmp_path)["real/piqe"].values())


def test_non_finite_weights_at_validation_raise_divergence_error(scoring_overrides, tmp_path, monkeypatch):
    def corrupt_weights(module):
        for parameter in module.networks.generator.parameters():
            parameter.data.fill_(math.nan)

    monkeypatch.setattr(RealATM, "on_validation_start", corrupt_weights)
    with pytest.raises(DivergenceError, match="not finite at iteration 3"):
        run_training(compose_config(*scoring_overrides), tmp_path)


def test_best_model_is_selected_only_among_validated_epochs(tiny_overrides, tmp_path):
    run_training(compose_config(*tiny_overrides, "schedule.epochs=3", "+trainer.check_val_every_n_epoch=2"), tmp_path)
    assert read_best_record(tmp_path)["iteration"] == 6


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("validation.brisque=absent.pth", "absent.pth, which is not a file"),
        (f"validation.brisque={__file__}", "cannot load BRISQUE weights"),
        ("validation.size=8", "at least 32"),
        ("best_by=test/psnr", "must be a validation score"),
        ("best_by=real/brisque", "has no value; choose from .*real/piqe"),
    ],
    ids=["absent_weights", "invalid_weights", "size", "test_score", "unavailable_score"],
)
def test_invalid_validation_setting_is_rejected(scoring_overrides, tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        run_training(compose_config(*scoring_overrides, override), tmp_path)
