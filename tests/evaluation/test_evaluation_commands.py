"""``realatm evaluate`` and ``realatm identify``, with their metrics and dataset layouts."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from fixtures import (
    SHARED_DATA,
    add_turbulence,
    convert_to_batch,
    get_cli_error,
    load_photo_crop,
    read_all_frames,
    requires_shared_data,
    run_cli,
    write_clip,
    write_frames,
)

from realatm.data.layouts import find_cases
from realatm.errors import InputError
from realatm.evaluation.identification import SimilarityMatrix, read_scores
from realatm.metrics.fidelity import align_to_reference, compute_psnr, compute_ssim
from realatm.metrics.iqa import load_metrics
from realatm.metrics.no_reference import compute_added_noise

CLIP = [load_photo_crop(left=160 + n) for n in range(3)]


@pytest.fixture(autouse=True)
def _offline_model_hub(monkeypatch, tmp_path):
    def raise_network_error(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr("pyiqa.archs.brisque_arch.load_file_from_url", raise_network_error)


@requires_shared_data
def test_metrics_match_published_reference_values():
    directory = SHARED_DATA / "metrics"
    no_reference_metrics, _ = load_metrics([], directory / "brisque_svm_weights.pth")
    for row in csv.DictReader((directory / "expected.csv").read_text().splitlines()):
        distorted, reference = (
            convert_to_batch(read_all_frames(directory / subdirectory / f"{row['image']}.png")[0].pixels)
            for subdirectory in ("distorted", "reference")
        )
        assert compute_psnr(distorted, reference) == pytest.approx(float(row["psnr"]), abs=0.01)
        assert compute_ssim(distorted, reference) == pytest.approx(float(row["ssim_luma"]), abs=0.002)
        assert no_reference_metrics["piqe"](distorted) == pytest.approx(float(row["piqe"]), abs=0.05)
        assert no_reference_metrics["brisque"](distorted) == pytest.approx(float(row["brisque_pyiqa"]), abs=0.1)


def test_psnr_is_computed_per_image():
    errors = torch.tensor([0.1, 0.01]).view(2, 1, 1, 1).expand(2, 3, 4, 4)
    assert compute_psnr(errors, errors * 0).tolist() == pytest.approx([20, 40])


def test_alignment_removes_shift_gain_and_offset():
    x, misaligned = convert_to_batch(load_photo_crop()), convert_to_batch(load_photo_crop(top=83, left=156)) * 0.5 + 0.2
    assert compute_psnr(misaligned, x) < 20 and compute_psnr(*align_to_reference(misaligned, x)) > 60


def test_added_noise_measures_noise_and_ignores_edge_contrast():
    y = torch.full((1, 3, 96, 96), 0.4)
    y[..., 48:] = 0.6
    assert compute_added_noise(y + torch.randn(96, 96) * 2 / 255, y) == pytest.approx(1.75, abs=0.15)
    assert abs(compute_added_noise((y - 0.5) * 2 + 0.5, y)) < 0.01


def test_find_cases_pairs_ground_truth_in_standard_dataset_layouts(tmp_path):
    for directory in (
        "chamber/1/turb",
        "atsyn/turb",
        "atsyn/blur",
        "otis/Pattern1",
        "own/frames",
        "pairs/turb/a",
        "moving/frames",
        "moving/truth",
    ):
        write_frames(tmp_path / directory, CLIP)
    for file in ("chamber/1/gt.png", "atsyn/gt.jpg", "otis/Pattern1/GT/p.png", "own/reference.png", "pairs/gt/a.png"):
        write_frames((tmp_path / file).parent, CLIP[:1], (tmp_path / file).name)
    (tmp_path / "panel").mkdir()
    for file in ("pairs/turb/b.mp4", "pairs/gt/b.mkv", "bare.mp4", "panel/video.mp4", "panel/peer.mp4"):
        write_clip(tmp_path / file, CLIP)
    ground_truths = {
        case.name: case.ground_truth and (case.ground_truth.path.name, case.needs_alignment)
        for case in find_cases(tmp_path)
    }
    assert ground_truths == {
        **{"chamber/1": ("gt.png", True), "atsyn": ("gt.jpg", False), "otis/Pattern1": ("p.png", True)},
        **{"own": ("reference.png", True), "moving": ("truth", False), "bare.mp4": None, "panel": None},
        **{"pairs/turb/a": ("a.png", False), "pairs/turb/b.mp4": ("b.mkv", False)},
    }
    (tmp_path / "pairs/gt/a.png").unlink()
    with pytest.raises(InputError, match="no ground truth of the same name"):
        find_cases(tmp_path)


def test_report_includes_noise_control_and_escapes_names(tmp_path, model, capsys):
    for name in ("=1+1", "<img src=x onerror=alert(1)> [bold]"):
        write_frames(tmp_path / "data" / name / "frames", add_turbulence([load_photo_crop()] * 4))
        write_frames(tmp_path / "data" / name, [load_photo_crop()], "truth.png")
    command = ["evaluate", tmp_path / "data", "--model", f"[red]<b>={model}", "--samples", 2, "-o", tmp_path / "out"]
    run_cli(*command)
    stdout, summary = capsys.readouterr().out, json.loads((tmp_path / "out/scores.json").read_text())["summary"]
    assert "BRISQUE is skipped" in stdout and "[red]<b>" in stdout
    assert set(summary["[red]<b>"]) == {"psnr", "ssim", "piqe", "added_noise", "colour_drift", "wobble"}
    assert summary["raw + noise"]["added_noise"]["mean"] > 0.5 and summary["raw input"]["added_noise"]["mean"] == 0
    html = (tmp_path / "out/report.html").read_text()
    assert "<img src=x" not in html and "<b>" not in html and "&lt;img src=x" in html
    assert html.count('src="') == html.count('src="data:') == 18
    assert "\n'=1+1,raw input," in (tmp_path / "out/scores.csv").read_text()
    assert "not an earlier output" in get_cli_error(*command[:-1], tmp_path / "data", "--overwrite")


def test_cmc_counts_ties_against_probe():
    assert SimilarityMatrix(np.array([[3, 2, 1], [3, 2, 1], [1, 1, 1]]), [0, 1, 0]).compute_cmc() == pytest.approx(
        [1 / 3, 2 / 3, 1]
    )


def test_score_matrix_accepts_spreadsheet_dialects_and_rejects_invalid_rows(tmp_path):
    (path := tmp_path / "scores.csv").write_bytes(
        "\ufeffprobe,Zoé,b,\r\nZoé, 0.9 ,1e-1,\r\n,,,\r\nb,0.6,0.5,\r\n".encode()
    )
    assert read_scores(path).compute_cmc() == [0.5, 1]
    for text in ("p;Doe, J;b\nDoe, J;0,9;0,1\nb;0,6;0,5", "p\ta\tb\na\t0.9\t0.1\nb\t0.6\t0.5"):
        path.write_text(text)
        assert read_scores(path).scores.tolist() == [[0.9, 0.1], [0.6, 0.5]]
    for text, expected_message in (
        ("p,a,a\na,1,2", "distinct"),
        ("p,a,b\nc,1,2", "line 2: 'c'"),
        ("p,a,b\na,1,x", "line 2"),
        ("p,a,b\na,1", "line 2"),
    ):
        path.write_text(text)
        assert expected_message in get_cli_error("identify", "--scores", path, "-o", tmp_path / "out")


def test_identify_computes_cmc_with_onnx_backbone(tmp_path, model):
    backbone = torch.nn.Sequential(torch.nn.AvgPool2d(4), torch.nn.InstanceNorm2d(3), torch.nn.Flatten()).eval()
    torch.onnx.export(backbone, (torch.rand(1, 3, 32, 32),), tmp_path / "net.onnx", external_data=False, verbose=False)
    for name in ("astronaut", "coffee", "chelsea"):
        write_frames(tmp_path / "gallery" / name, [load_photo_crop(name=name)])
        write_frames(
            tmp_path / "probes" / name / "clip",
            add_turbulence([load_photo_crop(name=name.replace("chelsea", "coffee"))] * 3),
        )
    path_options = ["--gallery", tmp_path / "gallery", "--probes", tmp_path / "probes", "-o", tmp_path / "out"]
    run_cli("identify", *path_options, "--backbone", tmp_path / "net.onnx", "--model", f"mine={model}")
    curves = json.loads((tmp_path / "out/cmc.json").read_text())
    assert curves["raw input"][0] == curves["mine"][0] == pytest.approx(2 / 3) and curves["mine"][2] == 1


def test_evaluate_prints_table_to_non_unicode_console(tmp_path, model, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    run_cli("evaluate", write_frames(tmp_path / "clip", CLIP), "--model", f"模型={model}", "-o", tmp_path / "報告")
    assert b"PIQE |" in sys.stdout.buffer.getvalue() and "模型" in (tmp_path / "報告/report.html").read_text("utf-8")


@requires_shared_data
def test_evaluate_prints_no_leak_warnings_at_exit(tmp_path, model):
    input_directory = write_frames(tmp_path / "clip", [load_photo_crop()])
    command = [
        Path(sys.executable).with_name("realatm"),
        "evaluate",
        input_directory,
        "--model",
        model,
        "-o",
        tmp_path / "out",
    ]
    weights_path = SHARED_DATA / "metrics" / "brisque_svm_weights.pth"
    process = subprocess.run([*command, "--brisque", weights_path], capture_output=True, text=True, check=True)
    assert "leaked" not in process.stderr
