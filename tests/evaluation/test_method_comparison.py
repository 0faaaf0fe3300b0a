"""Comparison with other methods: external results, extra metrics, confidence intervals, tables and backbones."""

import json
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
import transformers
from fixtures import add_turbulence, convert_to_batch, get_cli_error, load_photo_crop, run_cli, write_clip, write_frames

from realatm import InputError
from realatm.data.layouts import find_cases
from realatm.evaluation.backbones import load_backbone
from realatm.evaluation.external_results import find_results
from realatm.evaluation.intervals import estimate_confidence_interval
from realatm.evaluation.tables import Table
from realatm.evaluation.thumbnails import find_most_detailed_pixel
from realatm.metrics.iqa import load_metrics
from realatm.metrics.safe_loading import force_weights_only
from realatm.provenance import compute_sha256

DOWNLOAD_FUNCTIONS = [f"pyiqa.archs.{name}.load_file_from_url" for name in ("brisque_arch", "niqe_arch", "arch_util")]


@pytest.fixture(scope="module", autouse=True)
def _offline_model_hub():
    def raise_network_error(*_, **__):
        raise OSError("no network")

    with pytest.MonkeyPatch.context() as patch:
        for name in DOWNLOAD_FUNCTIONS:
            patch.setattr(name, raise_network_error)
        yield


@pytest.fixture(scope="module")
def evaluation(tmp_path_factory, model):
    """The root directory and the parsed report of an evaluation on six scenes, with two external results.

    ``oracle`` contains each ground truth, as an image or a video. ``half`` contains the inputs of three scenes.
    """
    root = tmp_path_factory.mktemp("evaluation")
    for index in range(6):
        ground_truth, name = load_photo_crop(48, 48, left=150 + 20 * index), f"scene{index}"
        clip = add_turbulence([ground_truth] * 3, 1.0, index)
        write_frames(root / "data/gt", [ground_truth], f"{name}.png")
        write_frames(root / "data/turb" / name, clip)
        write_frames(root / "oracle", [ground_truth], f"{name.upper()}.bmp")
        if index < 3:
            write_frames(root / "half/turb" / name, clip)
    (root / "oracle/SCENE5.bmp").unlink()
    write_clip(root / "oracle/scene5.mkv", [ground_truth] * 3, "ffv1", "bgr0")
    results = [f"--result={name}={root / name}" for name in ("oracle", "half")]
    metrics = [f"--metric={name}" for name in ("GMSD", "ssim", "niqe", "ms_ssim")]
    run_cli("evaluate", root / "data", f"--model=ours={model}", *results, *metrics, "--samples=1", "-o", root / "out")
    return SimpleNamespace(root=root, report=json.loads((root / "out/scores.json").read_text()))


def test_external_results_appear_in_table_with_paired_intervals(evaluation):
    summary = evaluation.report["summary"]
    assert summary["oracle"]["psnr"]["mean"] == 100 and summary["oracle"]["wobble"]["clips"] == 1
    gain = summary["oracle minus ours"]["psnr"]
    assert 50 < gain["low"] < gain["mean"] == pytest.approx(100 - summary["ours"]["psnr"]["mean"])
    assert "| oracle minus ours | 6 | " in (evaluation.root / "out/table.md").read_text("utf-8")
    html = (evaluation.root / "out/report.html").read_text("utf-8")
    assert [html.count(f"<figcaption>{name}<") for name in ("truth", "oracle", "half")] == [6, 6, 3]


def test_partial_result_is_compared_only_on_its_scenes(evaluation):
    report = evaluation.report
    psnr = {(row["method"], row["clip"]): row["psnr"] for row in report["clips"]}
    expected = np.mean([psnr["raw input", f"turb/scene{n}"] - psnr["ours", f"turb/scene{n}"] for n in range(3)])
    estimate = report["summary"]["half minus ours"]["psnr"]
    assert estimate == {"mean": pytest.approx(expected), "low": None, "high": None, "clips": 3}
    assert "no result from half" in " ".join(report["notes"])


def test_extra_metrics_are_computed_or_reported_as_unavailable(evaluation):
    summary, notes = evaluation.report["summary"], " ".join(evaluation.report["notes"])
    assert summary["oracle"]["gmsd"]["mean"] < 1e-3 < summary["ours"]["gmsd"]["mean"]
    assert summary["ours"]["pyiqa_ssim"]["mean"] == pytest.approx(summary["ours"]["ssim"]["mean"], abs=0.02)
    assert "NIQE is skipped" in notes and "MS_SSIM failed" in notes and "niqe" not in summary["ours"]
    assert r"GMSD $\downarrow$" in (evaluation.root / "out/table.tex").read_text()
    with pytest.raises(InputError, match="did you mean lpips"):
        load_metrics(["lpip"])


def test_report_records_provenance(evaluation, model):
    provenance = evaluation.report["provenance"]
    assert provenance["models"]["ours"]["sha256"] == compute_sha256(model) and provenance["version"] == version(
        "realatm"
    )
    assert provenance["settings"]["samples"] == 1 and list(provenance["results"]) == ["oracle", "half"]
    assert compute_sha256(model) in (evaluation.root / "out/report.html").read_text("utf-8")


def test_mismatched_or_ambiguous_result_is_rejected(evaluation, model, tmp_path):
    command = ["evaluate", evaluation.root / "data", "--model", model, "-o", tmp_path / "out", f"--result=a={tmp_path}"]
    write_frames(tmp_path / "other", [load_photo_crop(48, 48)] * 2)
    assert "like scene0" in get_cli_error(*command)
    write_frames(tmp_path / "scene0", [load_photo_crop(48, 48)] * 2)
    assert "--frames 2" in get_cli_error(*command)
    write_frames(tmp_path / "scene0", [load_photo_crop(40, 40)] * 3)
    assert "a's result has 3 frames of 40x40" in get_cli_error(*command)
    write_frames(tmp_path, [load_photo_crop(48, 48)], "scene0.png")
    assert "move or rename one" in get_cli_error(*command)
    assert "duplicate label" in get_cli_error(*command, f"--result=raw input={tmp_path}")


def test_results_match_scenes_only_by_unambiguous_name(tmp_path):
    def match_result_files(*files):
        root = tmp_path / files[0].replace("/", "_")
        for file in files:
            write_frames((root / file).parent, [load_photo_crop()], Path(file).name)
        return {name: source.path.relative_to(root).as_posix() for name, source in find_results(root, cases).items()}

    for scene in ("weak/1", "strong/1", "strong/v1.5"):
        write_frames(tmp_path / "data" / scene / "frames", [load_photo_crop()] * 2)
    cases = find_cases(tmp_path / "data")
    assert match_result_files("weak/1/frames/a.png", "v1.5/out.png") == {
        "weak/1": "weak/1/frames/a.png",
        "strong/v1.5": "v1.5/out.png",
    }
    assert match_result_files("v1.5/0.png", "v1.5/1.png") == {"strong/v1.5": "v1.5"}
    with pytest.raises(InputError, match="matches both scenes strong/1 and weak/1"):
        match_result_files("1.png")
    assert list(find_results(write_clip(tmp_path / "any.mp4"), cases[:1])) == [cases[0].name]


@pytest.mark.parametrize("clip_count", [6, 15])
@pytest.mark.parametrize(
    ("distribution", "mean"), [("normal", 0), ("uniform", 0.5), ("laplace", 0), ("exponential", 1)]
)
def test_confidence_intervals_have_nominal_coverage(distribution, mean, clip_count):
    samples = getattr(np.random.default_rng(1), distribution)(size=(600, clip_count))
    covered = [
        estimate["low"] <= mean <= estimate["high"] for estimate in map(estimate_confidence_interval, samples.tolist())
    ]
    assert 0.925 <= np.mean(covered) <= 0.99  # 600 trials give a standard error of 0.009


def test_small_or_tied_samples_have_no_interval():
    assert [
        estimate_confidence_interval(values)["low"] for values in ([1], [1, 2], [1, 2, 3, 4, 5], [0] * 7 + [1], [2] * 9)
    ] == [None] * 5


def test_labels_are_escaped_in_markdown_and_latex():
    table = Table("T", ["", "A ↑"], [["[a|b]_\\input{c} <i>\n5%", "-1.0\n[-2.0, 0.5]"]])
    assert table.format_markdown().splitlines()[-1] == r"| \[a\|b\]\_\\input{c} \<i\> 5% | -1.0 [-2.0, 0.5] |"
    escaped_label = r"{[}a\textbar{}b{]}\_\textbackslash{}input\{c\} \textless{}i\textgreater{} 5\%"
    assert (
        escaped_label + r" & \shortstack[r]{$-$1.0\\\scriptsize {[}$-$2.0, 0.5{]}} \\"
        in table.format_latex().splitlines()
    )


def test_zoom_center_prefers_low_contrast_texture_to_high_contrast_edge():
    image = np.full((160, 320, 3), 20, np.uint8)
    image[:, 80:] = 200
    image = cv2.GaussianBlur(image, (0, 0), 3)
    image[60:110, 230:280] = 190 + load_photo_crop(50, 50) // 16
    row, column = find_most_detailed_pixel(image)
    assert 60 < row < 110 and 230 < column < 280


def test_downloaded_weights_cannot_execute_code(tmp_path, monkeypatch):
    class PicklePayload:
        """Creates a marker file when it is unpickled."""

        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save(PicklePayload(), tmp_path / "download.pth")
    for name in DOWNLOAD_FUNCTIONS:
        monkeypatch.setattr(name, lambda *_: str(tmp_path / "download.pth"))
    metrics, notes = load_metrics(["cnniqa", "qalign"])
    assert list(metrics) == ["piqe"] and len(notes) == 3 and all("code" in note for note in notes)

    for name in ("hubconf.py", "remote.py"):
        (tmp_path / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(json.dumps({"auto_map": {"AutoConfig": "remote.Config"}}))
    for load_model in (
        lambda: torch.hub.load(str(tmp_path), "model", source="local"),
        lambda: torch.jit.load(tmp_path / "download.pth"),
        lambda: transformers.AutoConfig.from_pretrained(tmp_path, trust_remote_code=True),
    ):
        with force_weights_only(), pytest.raises(InputError, match="requires remote code"):
            load_model()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("model_type", ["dinov2", "swin", "resnet"])
def test_backbone_embedding_depends_on_top_and_bottom_rows(tmp_path, model_type):
    cropping_processor = transformers.BitImageProcessor(
        size={"shortest_edge": 72}, crop_size={"height": 64, "width": 64}
    )
    settings, processor = {
        "dinov2": (
            {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 8},
            cropping_processor,
        ),
        "swin": ({"embed_dim": 8, "depths": [1], "num_heads": [1], "window_size": 2}, cropping_processor),
        "resnet": (
            {"hidden_sizes": [8], "depths": [1]},
            transformers.ConvNextImageProcessor(size={"shortest_edge": 64}),
        ),
    }[model_type]
    torch.manual_seed(0)
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, **settings)).save_pretrained(
        tmp_path
    )
    processor.save_pretrained(tmp_path)
    embed_images, image = load_backbone(str(tmp_path), torch.device("cpu")), convert_to_batch(load_photo_crop(300, 100))
    for region in (np.s_[..., :30, :], np.s_[..., -30:, :]):
        modified_image = image.clone()
        modified_image[region] = 1 - modified_image[region]
        assert not torch.allclose(embed_images(modified_image), embed_images(image), atol=1e-5)
