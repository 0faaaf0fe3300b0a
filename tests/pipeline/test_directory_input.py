"""Input directories of frames, photos and clips, and the ``Conversion`` API."""

import numpy as np
import pytest
from fixtures import add_turbulence, get_cli_error, load_photo_crop, read_all_frames, run_cli, write_clip, write_frames

from realatm.data.sample import load_photograph
from realatm.media.sources import find_sources
from realatm.pipeline.conversion import Conversion
from realatm.pipeline.selection import Selection

RNG = np.random.default_rng(0)


def render_planet(center_x):
    rows, columns = np.mgrid[:96, :96]
    disk = np.hypot(rows - 48, columns - center_x) < 20
    return (150 * disk + RNG.normal(8, 2, disk.shape)).clip(0).astype("u1")[..., None]


@pytest.mark.parametrize(
    "degradation", ["tilt", "flicker", "dark frame", "duplicates", "narrow range", "planet enters", "noise"]
)
def test_degraded_frame_sequence_is_detected_as_one_clip(tmp_path, degradation):
    frames = add_turbulence([load_photo_crop(96, 96)] * 12, strength=5)
    frames = {
        "tilt": frames,
        "flicker": [frame // (1 + index % 2) for index, frame in enumerate(frames)],
        "dark frame": [frame * np.uint8(index != 1) for index, frame in enumerate(frames[:3])],
        "duplicates": [frames[index // 3] for index in range(12)],
        "narrow range": [frame // 8 + np.uint16(30_000) for frame in frames],
        "planet enters": [render_planet(4 * index - 60) for index in range(24)],
        "noise": [(frame / 4 + RNG.normal(60, 20, frame.shape)).clip(0).astype("u1") for frame in frames],
    }[degradation]
    (source,) = find_sources(write_frames(tmp_path, frames))
    assert len(source.files) == len(frames)


@pytest.mark.parametrize("photo_count", [2, 3, 8])
def test_photos_with_same_luminance_gradient_are_separate_sources(tmp_path, photo_count):
    gradient = np.linspace(150, 0, 96)[:, None, None]
    crops = [
        load_photograph(name)[top : top + 96, :128]
        for top in (20, 190)
        for name in ("astronaut", "coffee", "chelsea", "rocket")
    ]
    write_frames(tmp_path, [(crop * 0.4 + gradient).astype("u1") for crop in crops[:photo_count]], "DSC_{:04}.jpg")
    assert len(find_sources(tmp_path)) == photo_count


def test_all_videos_in_directory_are_restored_and_unsupported_files_reported(tmp_path, passthrough, capsys):
    (tmp_path / "in").mkdir()
    for name, codec in (("a.mp4", "libx264"), ("b.ts", "libx264"), ("c.mxf", "mpeg2video"), ("d.h264", "libx264")):
        write_clip(tmp_path / "in" / name, codec=codec)
    (tmp_path / "in" / "e.r3d").write_text("raw")
    assert [len(read_all_frames(path)) for path in passthrough(tmp_path / "in").iterdir()] == [10] * 4
    assert "e.r3d" in capsys.readouterr().err


def test_valid_files_are_restored_despite_truncated_files(tmp_path, model):
    directory = write_frames(tmp_path / "in", [load_photo_crop()], "a.png")
    (directory / "b.png").write_bytes((directory / "a.png").read_bytes()[:900])
    (directory / "c.mkv").write_bytes(write_clip(directory / "d.mkv").read_bytes()[:-900])
    for _ in range(2):
        message = get_cli_error("restore", directory, "-o", tmp_path / "out", "--model", model, "--overwrite")
        assert "b.png" in message and "c.mkv" in message
        assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a.png", "d.mkv"]


def test_unrelated_image_in_frame_directory_is_reported(tmp_path, passthrough, model, capsys):
    directory = write_frames(tmp_path / "in", [load_photo_crop(left=160 + index) for index in range(12)])
    write_frames(directory, [load_photo_crop(20, 20)], "preview.jpg")
    assert len(read_all_frames(passthrough(directory, "a.mp4"))) == 12 and "preview.jpg" in capsys.readouterr().err
    write_frames(directory, [load_photo_crop(20, 20)], "frame99.png")
    assert "frame99.png" in get_cli_error("restore", directory, "-o", tmp_path / "b.mp4", "--model", model)


def test_overwrite_preserves_results_of_other_inputs(tmp_path, model):
    for name in ("a.png", "b.png"):
        input_path = write_frames(tmp_path / "in", [load_photo_crop()], name) / name
        run_cli("restore", input_path, "-o", tmp_path / "out", "--model", model, "--overwrite")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a.png", "b.png"]


@pytest.mark.parametrize("input_type", ["video", "directory"])
def test_frame_source_is_rereadable_and_messages_are_deduplicated(tmp_path, input_type):
    frames, messages = [load_photo_crop(left=160 + index) for index in range(10)], []
    input_path = write_frames(tmp_path / "in", frames) if input_type == "directory" else write_clip(tmp_path / "a.mp4")

    def read_twice(source, writer):
        assert source.is_rereadable and source.frame_count == 3
        frame_pairs = list(zip(source, source, strict=True))
        for first, second in frame_pairs:
            np.testing.assert_array_equal(first.pixels, second.pixels)
        writer.write_frames(first for first, _ in frame_pairs)

    conversion = Conversion(read_twice, selection=Selection(0.08, 0.2, bayer="RGGB"), notify=messages.append)
    conversion.convert_input(input_path, tmp_path / "b.mkv")
    assert len(read_all_frames(tmp_path / "b.mkv")) == 3 and len(messages) == 1


def test_exception_in_progress_callback_cancels_conversion(tmp_path):
    class CancellationError(Exception):
        pass

    def cancel_after_four_frames(source, completed_count, total_count):
        if (completed_count, total_count) == (4, 10):
            raise CancellationError

    input_path = write_clip(tmp_path / "a.mp4")
    conversion = Conversion(lambda source, writer: writer.write_frames(source), on_progress=cancel_after_four_frames)
    with pytest.raises(CancellationError):
        conversion.convert_input(input_path, tmp_path / "b.mp4")
    assert list(tmp_path.iterdir()) == [input_path]
