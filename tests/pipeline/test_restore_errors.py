"""``realatm restore`` reports invalid input in one line, and a failed run leaves existing files intact."""

import json
import resource
import signal
import subprocess
import sys
import time

import pytest
import torch
from fixtures import VGG_PATH, get_cli_error, load_photo_crop, read_all_frames, run_cli, write_clip, write_frames
from PIL import Image
from safetensors.torch import load_file, save_file

from realatm import Restorer

CLI_COMMAND = [sys.executable, "-c", "from realatm.cli import main; main()"]


@pytest.fixture
def image_path(tmp_path):
    return write_frames(tmp_path / "in", [load_photo_crop()], "a.png") / "a.png"


def test_input_is_never_overwritten_and_output_requires_overwrite_flag(tmp_path, image_path, model):
    (tmp_path / "link.png").symlink_to(image_path)
    for target in (image_path, tmp_path / "link.png", image_path.parent, tmp_path):
        assert "overwrite the input" in get_cli_error(
            "restore", image_path, "-o", target, "--overwrite", "--model", model
        )
    for target in (tmp_path / "out.png", tmp_path / "frames"):
        run_cli("restore", image_path, "-o", target, "--model", model, "--amount", 0)
        assert "--overwrite" in get_cli_error("restore", image_path, "-o", target, "--model", model)
        run_cli("restore", image_path, "-o", target, "--model", model, "--overwrite")
        assert (read_all_frames(target)[0].pixels != load_photo_crop()).any()
    (tmp_path / "frames" / "unrelated.png").touch()
    assert "unrelated.png" in get_cli_error(
        "restore", image_path, "-o", tmp_path / "frames", "--model", model, "--overwrite"
    )


@pytest.mark.parametrize("is_10_bit", [False, True])
def test_overwrite_never_deletes_frames_written_by_other_software(tmp_path, model, is_10_bit):
    clip = write_clip(tmp_path / "clip.mp4", pixel_format="yuv420p10le" if is_10_bit else "yuv420p")
    command = ["restore", clip, "-o", tmp_path / "out", "--model", model, "--overwrite"]
    run_cli(*command)
    run_cli(*command, "--end", 0.1)
    assert len(list((tmp_path / "out").iterdir())) == 3
    Image.fromarray(load_photo_crop()).save(tmp_path / "out" / "000007.png")
    assert "000007.png" in get_cli_error(*command) and (tmp_path / "out" / "000007.png").exists()


def test_invalid_input_fails_with_one_line_error(tmp_path, image_path, model):
    (tmp_path / "empty.mp4").touch()
    for name in ("text.png", "text.mp4", "text.pdf"):
        (tmp_path / name).write_text("hello")
    (tmp_path / "truncated.png").write_bytes(image_path.read_bytes()[:500])
    clip = write_clip(tmp_path / "clip.mp4")
    for arguments, message in (
        ([tmp_path / "absent.png"], "does not exist"),
        ([tmp_path / "empty.mp4"], "is empty"),
        ([tmp_path / "text.png"], "as an image"),
        ([tmp_path / "truncated.png"], "as an image"),
        ([tmp_path / "text.mp4"], "as a video"),
        ([tmp_path / "text.pdf"], "as a video"),
        ([image_path, "-o", image_path / "under a file.png"], "cannot write"),
        ([image_path, "-o", tmp_path / "a.xyz"], "cannot write .xyz"),
        ([image_path, "--device", "cuda:99"], "not available"),
        ([image_path, "--crop", "90,0,20,20"], "exceeds the 96x64 frame"),
        ([image_path, "--amount", "nan"], "from 0 to 2"),
        ([clip, "-o", tmp_path / "a.png"], "--still"),
        ([clip, "--start", 9], "no frames"),
    ):
        assert message in get_cli_error("restore", *arguments, "--model", model)
    assert not [*tmp_path.rglob("*restored*"), *tmp_path.rglob(".partial*")]


def test_invalid_model_file_fails_with_one_line_error(tmp_path, image_path, model):
    weights, sizes = load_file(model), {"encoder": 8, "decoder": 4, "trunk": 16, "tail": 8, "stride": 2}
    for changed_weights, header, message in (
        ({}, {"format": 99}, "upgrade realatm"),
        ({}, {"format": 2, "kind": "other"}, "not a realatm model"),
        ({}, {"format": 2, "kind": "pyramid", "architecture": {"widths": [8, 8, 10**6]}}, "1 to 384"),
        ({}, {"architecture": sizes | {"trunk": 10**9}}, "from 4 to 1024"),
        ({}, {"architecture": {"encoder": 1024, "decoder": 1024, "latent": 1024}}, "exceeds the limit"),
        ({}, {"architecture": sizes | {"trunk": 32}}, "do not match"),
        ({}, {"architecture": "text"}, "not a realatm model"),
        ({"generator.stem.bias": torch.full((16,), torch.nan)}, {}, "not finite"),
        ({"generator.stem.weight": weights["generator.stem.weight"] * 3e38}, {}, "frame is not finite"),
    ):
        metadata = {"realatm": json.dumps({"format": 1, "architecture": sizes} | header)}
        save_file(weights | changed_weights, tmp_path / "invalid.safetensors", metadata)
        assert message in get_cli_error("restore", image_path, "--model", tmp_path / "invalid.safetensors")
    torch.save(weights, tmp_path / "pickle.pt")
    assert "not a realatm model" in get_cli_error("restore", image_path, "--model", tmp_path / "pickle.pt")
    assert "synatm, realatm, video" in get_cli_error("restore", image_path, "--model", "best")
    assert not list(tmp_path.rglob("*restored*"))


@pytest.mark.parametrize(("signal_number", "name"), [(signal.SIGINT, "out"), (signal.SIGKILL, "out.mp4")])
def test_terminated_process_leaves_no_output(tmp_path, model, signal_number, name):
    clip = write_clip(tmp_path / "a.mp4", [load_photo_crop(128, 128)] * 1000)
    command = [*CLI_COMMAND, "restore", clip, "-o", tmp_path / name, "--model", model]
    process = subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    while process.poll() is None and not list(tmp_path.glob(".partial*/new/*")):
        time.sleep(0.02)
    process.send_signal(signal_number)
    assert "Traceback" not in process.communicate()[1] and process.returncode in (130, -signal.SIGKILL)
    assert not (tmp_path / name).exists() and (signal_number == signal.SIGKILL or list(tmp_path.iterdir()) == [clip])


@pytest.mark.parametrize(
    "name", ["out.png", "out.jpg", "out.bmp", "out.ppm", "out.tif", "out.webp", "out.fits", "out.mkv"]
)
def test_write_past_file_size_limit_preserves_existing_output(tmp_path, image_path, model, name):
    (tmp_path / name).write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        message = get_cli_error("restore", image_path, "-o", tmp_path / name, "--model", model, "--overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write" in message and (tmp_path / name).read_text() == "old"


@pytest.mark.parametrize("name", ["out.png", "out"])
def test_file_created_at_output_path_during_run_is_preserved(tmp_path, image_path, model, monkeypatch, name):
    external_path = tmp_path / (name if "." in name else "out/thesis.txt")
    original_call = Restorer.__call__

    def create_file_and_restore(*arguments):
        external_path.parent.mkdir(exist_ok=True)
        external_path.write_text("external")
        return original_call(*arguments)

    monkeypatch.setattr(Restorer, "__call__", create_file_and_restore)
    fallback_path = tmp_path / name.replace("out", "out_2")
    assert str(fallback_path) in get_cli_error("restore", image_path, "-o", tmp_path / name, "--model", model)
    assert (
        external_path.read_text() == "external"
        and read_all_frames(fallback_path)[0].pixels.shape == load_photo_crop().shape
    )


@pytest.mark.parametrize("command", ["identify", "pack", "restore"])
def test_overwrite_preserves_hidden_files_in_output_directory(tmp_path, image_path, model, monkeypatch, command):
    monkeypatch.setattr("realatm.training.perceptual.get_vgg_weights_path", lambda _: VGG_PATH)
    (tmp_path / "scores.csv").write_text(",a,b\na,1,0\nb,0,1\n")
    options = {
        "identify": ["--scores", tmp_path / "scores.csv"],
        "pack": ["--clean", image_path.parent],
        "restore": [image_path, "--model", model],
    }[command]
    run_cli(command, *options, "-o", tmp_path / "out")
    (tmp_path / "out" / ".git").mkdir()
    (tmp_path / "out" / ".git" / "HEAD").write_text("main")
    expected_paths = sorted((tmp_path / "out").rglob("*"))
    run_cli(command, *options, "-o", tmp_path / "out", "--overwrite")
    assert sorted((tmp_path / "out").rglob("*")) == expected_paths


def test_help_and_restore_do_not_import_unneeded_libraries(image_path, model):
    script = "import sys; from realatm.cli import main; {}; assert not {} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script.format("pass", {"torch", "numpy"})], check=True)
    restore_call = f"main(['restore', {str(image_path)!r}, '--model', {str(model)!r}])"
    subprocess.run(
        [sys.executable, "-c", script.format(restore_call, {"lightning", "hydra", "numba", "wandb"})], check=True
    )
