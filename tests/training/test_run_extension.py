"""Extending a finished run, and resuming a run whose data has moved or changed."""

import json
import os
import shutil

import pytest
import yaml
from fixtures import compose_config
from safetensors.torch import load_file

from realatm import InputError
from realatm.evaluation.runs import Run
from realatm.train import run_training
from realatm.training import data_fingerprint
from realatm.training.builder import instantiate_config
from realatm.training.data_fingerprint import compute_data_fingerprint
from realatm.training.module import RealATM


@pytest.fixture(scope="module")
def original_run(tiny_overrides, tmp_path_factory):
    """The directory of a finished run of one epoch of 3 iterations."""
    run_directory = tmp_path_factory.mktemp("original_run")
    run_training(compose_config(*tiny_overrides, "schedule.epochs=1"), run_directory)
    return run_directory


@pytest.fixture
def run_directory(original_run, tmp_path):
    return shutil.copytree(original_run, tmp_path / "run")


@pytest.fixture
def copied_data(tiny_overrides, tmp_path):
    """A copy of ``data.clean`` with new modification times."""
    return shutil.copytree(compose_config(*tiny_overrides).data.clean, tmp_path / "copy", copy_function=shutil.copyfile)


def read_json(path):
    return json.loads(path.read_text())


def test_larger_epoch_count_extends_run_on_the_longer_schedule(tiny_overrides, original_run, run_directory):
    config = compose_config(*tiny_overrides, "schedule.epochs=3")
    run_training(config, run_directory)
    rates, schedule = Run("", run_directory).read_curves()["rate"], instantiate_config(config.schedule)
    assert [rates[iteration + 1] for iteration in range(3, 9)] == pytest.approx([*map(schedule, range(3, 9))])
    assert rates[4] > rates[3] and read_json(run_directory / "scores.json")["iteration"] == 9
    record = read_json(run_directory / "run.json")
    assert [(start["iteration"], start["epochs"]) for start in record["starts"]] == [(0, 1), (3, 3)]
    assert (record["id"], record["status"]) == (read_json(original_run / "run.json")["id"], "finished")
    for name, archived_name in (("model.safetensors", "final_0001.safetensors"), ("scores.json", "final_0001.json")):
        original_bytes = (original_run / name).read_bytes()
        assert (run_directory / "models" / archived_name).read_bytes() == original_bytes
        assert (run_directory / name).read_bytes() != original_bytes
    with pytest.raises(InputError, match=r"schedule\.epochs=3 \(now 2\)"):
        run_training(compose_config(*tiny_overrides, "schedule.epochs=2"), run_directory)


def test_unfinished_extension_has_no_test_scores(tiny_overrides, run_directory, monkeypatch):
    monkeypatch.setattr(RealATM, "on_test_start", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_training(compose_config(*tiny_overrides, "schedule.epochs=2"), run_directory)
    scores = read_json(run_directory / "scores.json")
    assert "val/psnr" in scores and "test/psnr" not in scores


def test_run_with_moved_data_resumes_to_identical_weights(tiny_overrides, run_directory, copied_data, tmp_path):
    expected_directory = shutil.copytree(run_directory, tmp_path / "expected")
    run_training(compose_config(*tiny_overrides), expected_directory)
    run_training(compose_config(*tiny_overrides, f"data.clean={copied_data}"), run_directory)
    actual, expected = (load_file(path / "model.safetensors") for path in (run_directory, expected_directory))
    assert all(actual[key].equal(expected[key]) for key in expected)
    assert yaml.safe_load((run_directory / "config.yaml").read_bytes())["data"]["clean"] == str(copied_data)


@pytest.mark.parametrize("is_same_path", [False, True], ids=["other_path", "same_path"])
def test_resume_rejects_different_data(tiny_overrides, run_directory, copied_data, is_same_path):
    config = compose_config(*tiny_overrides, f"data.clean={copied_data}", "schedule.epochs=1")
    if is_same_path:
        run_training(config, run_directory)
    record = read_json(run_directory / "run.json")
    (copied_data / "camera.png").unlink()
    with pytest.raises(InputError, match=r"the files in data\.clean=.*copy differ"):
        run_training(config, run_directory)
    assert read_json(run_directory / "run.json") == record


def test_run_without_fingerprints_resumes_only_with_its_data_paths(tiny_overrides, run_directory, copied_data):
    record = read_json(run_directory / "run.json")
    fingerprints = record.pop("data_fingerprints")
    (run_directory / "run.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match=r"contains a run with data\.clean="):
        run_training(compose_config(*tiny_overrides, f"data.clean={copied_data}"), run_directory)
    run_training(compose_config(*tiny_overrides, "schedule.epochs=1"), run_directory)
    assert read_json(run_directory / "run.json")["data_fingerprints"] == fingerprints


def test_fingerprint_ignores_modification_times_and_other_files(copied_data):
    expected = compute_data_fingerprint(copied_data)
    os.utime(copied_data / "camera.png", (0, 0))
    (copied_data / "notes.txt").write_text("not an image")
    shutil.copyfile(copied_data / "camera.png", copied_data / "._camera.png")
    assert compute_data_fingerprint(copied_data) == expected


@pytest.mark.parametrize("offset", [0, 50_000, 99_999])
def test_fingerprint_detects_changed_byte_in_file_of_equal_size(tmp_path, offset):
    path, contents = tmp_path / "clip.mp4", bytearray(100_000)
    path.write_bytes(contents)
    original_fingerprint = compute_data_fingerprint(path)
    contents[offset] = 1
    path.write_bytes(contents)
    assert compute_data_fingerprint(path) != original_fingerprint


def test_fingerprint_covers_name_and_size_of_unsampled_file(copied_data, monkeypatch):
    monkeypatch.setattr(data_fingerprint, "MAX_SAMPLED_FILE_COUNT", 1)
    fingerprints = {compute_data_fingerprint(copied_data)}
    renamed_path = (copied_data / "coffee.png").rename(copied_data / "tea.png")
    fingerprints.add(compute_data_fingerprint(copied_data))
    renamed_path.write_bytes(renamed_path.read_bytes() + b"\0")
    assert len(fingerprints | {compute_data_fingerprint(copied_data)}) == 3
