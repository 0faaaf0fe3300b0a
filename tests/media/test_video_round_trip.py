"""A video that passes through ``restore --amount 0`` is preserved, and a corrupt one is rejected."""

from fractions import Fraction

import numpy as np
import pytest
from fixtures import get_cli_error, load_photo_crop, measure_psnr, read_all_frames, write_clip, write_frames
from video_fixtures import decode_video, detect_beep_timestamps, write_ser

from realatm.media.sources import find_single_source


@pytest.mark.parametrize(
    ("suffix", "codec", "pixel_format"),
    [
        *[(suffix, "libx264", "yuv420p") for suffix in (".mp4", ".MOV", ".mkv")],
        *[(".avi", "mjpeg", "yuvj420p"), (".avi", "mpeg4", "yuv420p"), (".webm", "libvpx-vp9", "yuv420p")],
        (".gif", "gif", "rgb8"),
    ],
)
def test_round_trip_preserves_frame_count_timestamps_and_pixels(tmp_path, passthrough, suffix, codec, pixel_format):
    tags = {"color_range": 2} if "j" in pixel_format else {}
    input_path = write_clip(tmp_path / f"a: b,c=é{suffix}", None, codec, pixel_format, Fraction(30000, 1001), **tags)
    output_path = passthrough(input_path)
    expected_timestamps = [frame.time for frame in decode_video(input_path)]
    assert [frame.time for frame in decode_video(output_path)] == pytest.approx(expected_timestamps, abs=1e-6)
    frame_pairs = zip(read_all_frames(input_path), read_all_frames(output_path), strict=True)
    assert min(measure_psnr(expected.pixels, actual.pixels) for expected, actual in frame_pairs) > 37


@pytest.mark.parametrize("output_name", ["out.mp4", "out.mkv", "out.webm", "out.gif"])
def test_variable_frame_rate_timestamps_are_preserved(tmp_path, passthrough, output_name):
    timestamps_ms = [0, 30, 60, 200, 220, 500, 530, 560, 600, 900]
    output_path = passthrough(write_clip(tmp_path / "a.mkv", timestamps_ms=timestamps_ms), output_name)
    assert [round(1000 * frame.time) for frame in decode_video(output_path)] == timestamps_ms
    assert len(read_all_frames(output_path)) == 10


@pytest.mark.parametrize(
    ("input_name", "audio_codec", "output_name"),
    [("a.mp4", "aac", "b.mp4"), ("a.mp4", "aac", "b.webm"), ("a.mov", "pcm_s16le", "b.mp4"), ("a.mp4", "aac", "b.mkv")],
)
def test_audio_stays_synchronized_with_video(tmp_path, passthrough, input_name, audio_codec, output_name):
    output_path = passthrough(write_clip(tmp_path / input_name, audio_codec=audio_codec), output_name)
    assert detect_beep_timestamps(output_path)[0] - decode_video(output_path)[0].time == pytest.approx(0.2, abs=0.01)


def test_time_range_trims_both_video_and_audio(tmp_path, passthrough):
    input_path = write_clip(tmp_path / "a.mp4", audio_codec="aac")
    output_path = passthrough(
        input_path, "b.mp4", "--start", 0.12, "--end", "0:00.32", "--crop", "8,4,40,32", "--compare"
    )
    frames = read_all_frames(output_path)
    assert len(frames) == 5 and frames[0].pixels.shape == (32, 80, 3)
    assert measure_psnr(frames[0].pixels[:, 40:], read_all_frames(input_path)[3].pixels[4:36, 8:48]) > 35
    assert detect_beep_timestamps(output_path)[0] == pytest.approx(0.08, abs=0.01)


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_rotation_is_applied_to_pixels_and_pixel_aspect_ratio(tmp_path, passthrough, degrees):
    output_path = passthrough(write_clip(tmp_path / "a.mp4", rotation=degrees, sample_aspect_ratio=Fraction(4, 3)))
    assert decode_video(output_path)[0].rotation == 0
    assert measure_psnr(read_all_frames(output_path)[0].pixels, np.rot90(load_photo_crop(), degrees // 90)) > 35
    assert find_single_source(output_path).info.pixel_aspect_ratio == (
        Fraction(3, 4) if degrees % 180 else Fraction(4, 3)
    )


@pytest.mark.parametrize(
    ("pixel_format", "matrix", "color_range", "transfer"),
    [("yuv420p", 1, 1, 1), ("yuv420p", 6, 2, 6), ("yuv420p10le", 9, 1, 18)],
)
def test_color_values_color_tags_and_bit_depth_are_preserved(
    tmp_path, passthrough, pixel_format, matrix, color_range, transfer
):
    color = np.array([200, 60, 30], np.uint8)
    tags = {"colorspace": matrix, "color_range": color_range, "color_primaries": matrix, "color_trc": transfer}
    input_path = write_clip(tmp_path / "a.mp4", [np.tile(color, (32, 32, 1))] * 3, pixel_format=pixel_format, **tags)
    expected, actual = decode_video(input_path)[0], decode_video(passthrough(input_path))[0]
    assert {key: getattr(actual, key) for key in tags} == tags and actual.format.name == expected.format.name
    for actual_plane, expected_plane in zip(actual.planes, expected.planes, strict=True):
        assert abs(int(bytes(actual_plane)[0]) - int(bytes(expected_plane)[0])) <= 1
    np.testing.assert_allclose(read_all_frames(input_path)[0].rgb[9, 9] * 255, color, atol=2)


def test_10_bit_gradient_is_not_quantized_to_8_bits(tmp_path, passthrough):
    ramp = np.linspace(20000, 24000, 64).astype("u2")[None, :, None] * np.ones((32, 1, 3), "u2")
    output_path = passthrough(write_clip(tmp_path / "a.mp4", [ramp] * 3, pixel_format="yuv420p10le"))
    pixels = read_all_frames(output_path)[0].pixels
    assert len(np.unique(pixels)) > 35 and measure_psnr(pixels, ramp) > 55


@pytest.mark.parametrize("size", [(1, 1), (33, 47)])
@pytest.mark.parametrize("output_name", ["a.mp4", "a.webm", "a.avi"])
def test_frames_with_odd_width_or_height_are_encoded(tmp_path, passthrough, size, output_name):
    frames = read_all_frames(passthrough(write_frames(tmp_path / "in", [load_photo_crop(*size)] * 3), output_name))
    assert len(frames) == 3 and measure_psnr(frames[0].pixels, load_photo_crop(*size)) > 33


@pytest.mark.parametrize("dtype", ["u1", "<u2"])
@pytest.mark.parametrize("is_bayer", [False, True])
def test_ser_input_is_written_losslessly(tmp_path, passthrough, dtype, is_bayer):
    frames = np.random.default_rng(0).integers(np.iinfo(dtype).max // 4, size=(4, 32, 48)).astype(dtype)
    frames[:, ::2, ::2] *= 3 if is_bayer else 1  # the red samples of RGGB
    input_path = write_ser(tmp_path / "a.ser", frames, 8 * is_bayer)
    expected, actual = (
        np.stack([frame.pixels for frame in read_all_frames(path)]) for path in (input_path, passthrough(input_path))
    )
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert actual.dtype == frames.dtype
    assert actual[..., 0].mean() > 2.5 * actual[..., 2].mean() if is_bayer else np.array_equal(actual[..., 0], frames)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi", ".webm", ".gif", ".ser"])
def test_truncated_video_is_rejected_without_writing_output(tmp_path, model, suffix):
    frames, path = np.stack([load_photo_crop(left=5 * index) for index in range(30)]), tmp_path / f"a{suffix}"
    codec = {".avi": ("mpeg4",), ".webm": ("libvpx-vp9",), ".gif": ("gif", "rgb8")}.get(suffix, ())
    if suffix == ".ser":
        write_ser(path, frames, 100)
    else:
        write_clip(path, frames, *codec, options={"movflags": "+faststart"} if suffix == ".mp4" else {})
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 4 // 5])
    assert path.name in get_cli_error("restore", path, "--model", model)
    assert list(tmp_path.iterdir()) == [path]


def test_mid_stream_corruption_is_rejected(tmp_path, model):
    data = bytearray(
        write_clip(tmp_path / "a.mp4", [load_photo_crop(left=5 * index) for index in range(30)]).read_bytes()
    )
    data[len(data) // 2 : len(data) // 2 + 300] = bytes(300)
    (tmp_path / "a.mp4").write_bytes(data)
    assert "a.mp4" in get_cli_error("restore", tmp_path / "a.mp4", "--model", model)


@pytest.mark.parametrize("playlist_name", ["list.mp4", "list.m3u8"])
@pytest.mark.parametrize(
    "text",
    ["ffconcat version 1.0\nfile a.ts\n", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.ts\n#EXT-X-ENDLIST\n"],
)
def test_playlists_are_rejected(tmp_path, model, playlist_name, text):
    write_clip(tmp_path / "a.ts")
    (tmp_path / playlist_name).write_text(text)
    assert "playlist" in get_cli_error(
        "restore", tmp_path / playlist_name, "-o", tmp_path / "out.mp4", "--model", model
    )
