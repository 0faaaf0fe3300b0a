"""The ``--wandb`` options of ``evaluate``, ``identify`` and ``tables``, tested by reading offline runs back."""

import json

import pytest
import wandb
from fixtures import add_turbulence, get_cli_error, load_photo_crop, run_cli, write_frames
from wandb_fixtures import read_offline_run

from realatm.evaluation.tables import Table
from realatm.evaluation.wandb_tables import convert_to_columns


@pytest.fixture
def identify_command(tmp_path):
    (tmp_path / "scores.csv").write_text("probe,a,b\na,0.9,0.1\nb,0.6,0.5\n")
    return ["identify", "--scores", f"mine={tmp_path / 'scores.csv'}", "-o", tmp_path / "out", "--overwrite"]


def test_evaluate_logs_its_table(tmp_path, model):
    write_frames(tmp_path / "data", add_turbulence([load_photo_crop()] * 2))
    run_cli("evaluate", tmp_path / "data", "--model", f"mine={model}", "-o", tmp_path / "report", "--wandb")
    summary = json.loads((tmp_path / "report" / "scores.json").read_text())["summary"]
    piqe_scores = {label: row["PIQE ↓"] for label, row in read_offline_run(tmp_path).read_table("evaluation").items()}
    assert piqe_scores == pytest.approx({label: row["piqe"]["mean"] for label, row in summary.items()}, abs=0.05)


def test_identify_logs_only_on_request(tmp_path, identify_command, capsys):
    run_cli(*identify_command)
    assert not (tmp_path / "wandb").exists()
    run_cli(*identify_command, "--wandb", "--wandb-project", "faces")
    run = read_offline_run(tmp_path)
    assert run.project == "faces" and f"wandb sync {run.files_directory.parent}" in capsys.readouterr().err
    assert run.read_table("identification") == {"mine": {"Method": "mine", "Probes": 2, "Top-1": 0.5}}


def test_tables_logs_both_models_next_to_published_scores(tmp_path, capsys):
    piqe_scores = {"raw input": 60, "raw + noise": 30, "synatm": 65, "realatm": 45}
    contents = {
        "synatm": {"test/input_psnr": 24, "test/psnr": 27, "test/input_ssim": 0.7, "test/ssim": 0.8},
        "report": {"summary": {label: {"piqe": {"mean": score}} for label, score in piqe_scores.items()}},
    }
    for name, content in contents.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "scores.json").write_text(json.dumps(content))
    run_cli("tables", tmp_path, "--format", "latex", "--wandb")
    assert "wandb" not in capsys.readouterr().out.replace(str(tmp_path), "")
    run = read_offline_run(tmp_path)
    table1, table2 = run.read_table("paper/table1"), run.read_table("paper/table2")
    assert (table1["synatm"]["PSNR"], table1["synatm"]["Paper's PSNR"]) == (27, 30.61)
    assert {label: row["PIQE"] for label, row in table2.items()} == piqe_scores
    assert (table2["realatm"]["BRISQUE"], table2["realatm"]["Paper's PIQE"]) == (None, 49.95)


def test_failed_login_is_reported_in_one_line_after_results_are_written(tmp_path, identify_command, monkeypatch):
    def raise_login_error(mode, **_):
        raise wandb.UsageError(f"no API key for {mode} mode")

    monkeypatch.setattr(wandb, "init", raise_login_error)
    assert "online mode); run `wandb login`" in get_cli_error(*identify_command, "--wandb-online")
    assert (tmp_path / "out" / "cmc.json").exists()


def test_interval_gets_a_separate_column():
    table = Table("Means", ["", "PSNR"], [["a", "20.50\n[19.00, 22.00]"], ["b", ""]])
    expected = {"Method": ["a", "b"], "PSNR": [20.5, None], "PSNR 95% interval": ["[19.00, 22.00]", ""]}
    assert convert_to_columns(table) == expected
