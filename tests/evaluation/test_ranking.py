"""``realatm rank``: score directions, means over seeds, and runs that differ in many settings."""

import json

import pytest
import yaml
from fixtures import get_cli_error

from realatm.evaluation.ranking import build_ranking_table
from realatm.evaluation.runs import find_runs


def write_run(run_directory, settings, scores, metrics_csv="step\n"):
    (run_directory / "metrics" / "version_0").mkdir(parents=True)
    (run_directory / "metrics" / "version_0" / "metrics.csv").write_text(metrics_csv)
    (run_directory / "train.log").touch()
    (run_directory / "config.yaml").write_text(yaml.safe_dump(settings | {"out": str(run_directory)}, sort_keys=False))
    (run_directory / "scores.json").write_text(json.dumps({"test/psnr": 20} | scores))


@pytest.mark.parametrize(
    ("score_spec", "expected_order"),
    [
        *(("val/psnr", "ba"), ("real/piqe", "ab"), ("real/brisque", "ab"), ("max:real/piqe", "ba")),
        *(("teacher/pixel", "ba"), ("min:mine", "ab"), ("max:mine", "ba")),
    ],
)
def test_runs_are_ranked_in_the_direction_of_the_score(tmp_path, score_spec, expected_order):
    for name, value in (("a", 1), ("b", 2)):
        scores = dict.fromkeys(("val/psnr", "real/piqe", "real/brisque", "mine"), value)
        write_run(tmp_path / name, {"name": name}, scores, f"step,teacher/pixel\n1,{value}\n2,{3 - value}\n")
    assert "".join(row[0] for row in build_ranking_table(find_runs(tmp_path), score_spec).rows) == expected_order


def test_runs_that_differ_only_in_seed_are_averaged(tmp_path):
    for index, (vae_weight, seed, piqe) in enumerate([(0.1, 0, 10), (0.1, 1, 50), (0.2, 0, 20), (0.2, 1, 22)]):
        write_run(tmp_path / str(index), {"seed": seed, "loss": {"vae": vae_weight}}, {"real/piqe": piqe})
    write_run(tmp_path / "4", {"seed": 2, "loss": {"vae": 0.2}}, {"real/piqe": 0}, "step,real/piqe\n1,0\n2,nan\n")
    table = build_ranking_table(find_runs(tmp_path), "real/piqe")
    assert table.header == ["Run", "loss.vae", "real/piqe"]
    assert table.rows == [["2, 3", 0.2, "21.0000\n±1.4142"], ["0, 1", 0.1, "30.0000\n±28.2843"]]
    assert table.notes[-1] == "Unfinished, or without that score: 4"


def test_settings_that_change_together_share_one_column(tmp_path):
    for index in range(4):
        generator_settings = {f"key{number}": index // 2 + number for number in range(20)}
        write_run(tmp_path / str(index), {"generator": generator_settings, "rate": index % 2}, {"val/ssim": index})
    table = build_ranking_table(find_runs(tmp_path), "val/ssim")
    assert table.header == ["Run", "generator.key0", "rate", "val/ssim"] and len(table.rows) == 4
    assert table.notes[0].endswith("generator.key10 and 9 more settings.")


def test_unknown_direction_and_absent_score_are_rejected(tmp_path):
    write_run(tmp_path / "a", {"name": "a"}, {"mine": 1})
    assert "min:KEY or max:KEY" in get_cli_error("rank", tmp_path, "--by", "mine")
    assert "available scores for --by: mine, test/psnr" in get_cli_error("rank", tmp_path, "--by", "real/piqe")
