"""A preview equals the result of a full run, and ``restore --preview`` writes it as a contact sheet."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
from fixtures import (
    add_turbulence,
    get_cli_error,
    load_photo_crop,
    measure_psnr,
    read_all_frames,
    run_cli,
    write_clip,
    write_frames,
)

from realatm.media.sources import find_single_source
from realatm.pipeline.preview import create_preview
from realatm.pipeline.restore import RestorationJob
from realatm.pipeline.selection import FrameSource, Selection
from realatm.restoration.restorer import Restorer


@pytest.fixture(scope="module")
def turbulent_frames():
    return add_turbulence([load_photo_crop(64, 96)] * 20, strength=2.5)


@pytest.fixture(scope="module")
def clip_path(tmp_path_factory, turbulent_frames):
    return write_clip(tmp_path_factory.mktemp("preview") / "clip.mkv", turbulent_frames)


def open_frame_source(path, **selection):
    return FrameSource(find_single_source(path), Selection(**selection))


def run_job(job, source):
    """Return the frames that ``job`` writes for ``source``."""
    frames = []
    job(source, SimpleNamespace(write_frames=frames.extend))
    return frames


@pytest.mark.parametrize("options", [{}, {"model": "realatm"}, {"stabilization": "lock"}])
def test_preview_equals_full_run_at_each_amount_without_fusing_again(clip_path, options, monkeypatch):
    source = open_frame_source(clip_path, start=0.08, crop=(8, 4, 80, 56))
    expected_by_amount = {amount: run_job(RestorationJob(amount=amount, **options), source) for amount in (0.1, 1.5)}
    preview = create_preview(RestorationJob(**options), source, 0.2, frame_count=4)
    monkeypatch.delattr(Restorer, "fuse_frames")
    assert preview.matches_full_run and preview.selected_index == 0 and len(preview.frames) == 4
    for amount, expected in expected_by_amount.items():
        for index in range(4):
            assert np.array_equal(preview.get_restored_frame(index, amount).pixels, expected[3 + index].pixels)
    assert not np.array_equal(preview.get_restored_frame(0, 0.1).pixels, preview.get_restored_frame(0, 1.5).pixels)


def test_preview_of_duplicate_frame_equals_full_run(tmp_path, turbulent_frames):
    source = open_frame_source(write_frames(tmp_path, [frame for frame in turbulent_frames[:10] for _ in range(2)]))
    preview = create_preview(RestorationJob(), source, 5 / 25, frame_count=1)
    assert np.array_equal(preview.get_restored_frame(0, 1).pixels, run_job(RestorationJob(), source)[5].pixels)
    assert not np.array_equal(preview.get_restored_frame(0, 1).pixels, preview.get_input_frame(0).pixels)


def test_preview_near_clip_end_contains_last_frames_and_fuses_earlier_ones(clip_path, monkeypatch):
    monkeypatch.setattr("realatm.pipeline.preview.PREROLL_FRAME_COUNT", 14)
    preview = create_preview(RestorationJob(), open_frame_source(clip_path), 18 / 25)
    expected = run_job(RestorationJob(), open_frame_source(clip_path))[18].pixels
    assert not preview.matches_full_run and (len(preview.frames), preview.selected_index) == (12, 10)
    assert np.array_equal(preview.get_input_frame(10).pixels, read_all_frames(clip_path)[18].pixels)
    input_psnr = measure_psnr(preview.get_input_frame(10).pixels, expected)
    assert measure_psnr(preview.get_restored_frame(10, 1).pixels, expected) > input_psnr + 3
    assert preview.format_report(1).startswith("1 shot")


def test_still_preview_equals_full_run_unless_clip_exceeds_frame_limit(clip_path, monkeypatch):
    source = open_frame_source(clip_path, end=0.4)
    preview = create_preview(RestorationJob(still=True), source, 0.2)
    (expected,) = run_job(RestorationJob(still=True, amount=0.5), source)
    assert preview.matches_full_run and np.array_equal(preview.get_restored_frame(0, 0.5).pixels, expected.pixels)
    monkeypatch.setattr("realatm.pipeline.preview.MAX_STILL_PREVIEW_FRAME_COUNT", 6)
    preview = create_preview(RestorationJob(still=True), source, 0.2)
    assert not preview.matches_full_run and "of 6 frames" in preview.format_report(1)


def has_panel(sheet, panel):
    """Return whether a region of ``sheet`` equals ``panel`` exactly."""
    height, width = panel.shape[:2]
    corners = np.argwhere((sheet == panel[0, 0]).all(axis=2))
    return any(np.array_equal(sheet[y : y + height, x : x + width], panel) for y, x in corners)


def test_contact_sheet_contains_input_and_result_at_full_resolution(clip_path, tmp_path):
    run_cli("restore", clip_path, "--preview", "--at", "0.2", "--amount", 0.7)
    run_cli("restore", clip_path, "-o", tmp_path / "full", "--amount", 0.7)
    (sheet,) = read_all_frames(clip_path.with_name("clip_preview.png"))
    assert has_panel(sheet.pixels, read_all_frames(clip_path)[5].pixels)
    assert has_panel(sheet.pixels, read_all_frames(tmp_path / "full")[5].pixels)
    assert not has_panel(sheet.pixels, read_all_frames(tmp_path / "full")[6].pixels)
    assert "already exists" in get_cli_error("restore", clip_path, "--preview")


def test_contact_sheet_supports_16_bit_grayscale_image(tmp_path):
    gray = load_photo_crop(40, 24, "camera")
    path = write_frames(tmp_path, [gray.astype("u2") * 257], "gray16.png") / "gray16.png"
    run_cli("restore", path, "--preview", "-o", tmp_path / "sheet.png")
    assert has_panel(read_all_frames(tmp_path / "sheet.png")[0].pixels, gray)
    assert "would overwrite the input" in get_cli_error("restore", path, "--preview", "-o", path, "--overwrite")


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--preview", "--at", "9"], "no frames from 9 s"),
        (["--preview", "--at", "0.1", "--start", "0.2"], "not in the range"),
        (["--preview", "--crop", "90,0,40,40"], "exceeds the 96x64 frame"),
        (["--preview", "--stack"], "use --still"),
        (["--preview", "--amount", "3"], "from 0 to 2"),
        (["--preview", "-o", "out.mp4"], "not an image file"),
        (["--at", "0.2"], "add --preview"),
    ],
)
def test_invalid_preview_options_fail_without_output(clip_path, tmp_path, monkeypatch, options, expected_message):
    monkeypatch.chdir(tmp_path)
    assert expected_message in get_cli_error("restore", clip_path, "-o", "sheet.png", *options)
    assert not list(tmp_path.iterdir())


def test_pipe_input_is_rejected_before_it_is_read(tmp_path):
    os.mkfifo(tmp_path / "camera")
    assert "is a pipe" in get_cli_error("restore", tmp_path / "camera", "--preview")
    assert "is a pipe" in get_cli_error("ui", tmp_path / "camera", "--no-browser")
