"""Codec selection, and preservation of tags, subtitles, chapters, HDR metadata and alpha in video outputs."""

from fractions import Fraction

import av
import numpy as np
import pytest
from fixtures import get_cli_error, load_photo_crop, measure_psnr, read_all_frames, write_clip, write_frames
from hypothesis import given
from hypothesis import strategies as st
from video_fixtures import add_subtitle_and_chapters, decode_video, remux_video

from realatm.media.color import convert_to_srgb
from realatm.media.sources import find_single_source
from realatm.media.video.tags import advance_timecode

TAGS = {"timecode": "10:00:00:00", "creation_time": "2020-01-02T03:04:05.000000Z", "title": "Range, é"}
HDR_TAGS = {"colorspace": 9, "color_primaries": 9, "color_trc": 16}
MASTERING_DISPLAY = "G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50)"


@pytest.mark.parametrize(
    ("suffix", "codec", "pixel_format", "options"),
    [
        (".mov", "prores_ks", "yuv422p10le", {"profile": "lt"}),
        (".mov", "prores_ks", "yuv444p10le", {"profile": "4444"}),
        (".mov", "dnxhd", "yuv422p10le", {"profile": "dnxhr_hqx"}),
        (".mkv", "ffv1", "yuv422p10le", {}),
        (".avi", "utvideo", "gbrp", {}),
        (".mp4", "libx264", "yuv422p10le", {}),
    ],
)
def test_editing_codec_profile_and_pixel_format_are_preserved(
    tmp_path, passthrough, suffix, codec, pixel_format, options
):
    input_path = write_clip(
        tmp_path / f"a{suffix}", [load_photo_crop(128, 256)] * 2, codec, pixel_format, encoder=options
    )
    output_path = passthrough(input_path)
    expected, actual = find_single_source(input_path).info, find_single_source(output_path).info
    assert (actual.codec, actual.profile, actual.pixel_format) == (
        expected.codec,
        expected.profile,
        expected.pixel_format,
    )
    assert measure_psnr(read_all_frames(output_path)[0].pixels, read_all_frames(input_path)[0].pixels) > 38


@pytest.mark.parametrize(
    ("codec_option", "codec", "suffix"),
    [("H.264", "h264", ".mp4"), ("h265", "hevc", ".mp4"), ("ProRes", "prores", ".mov"), ("ffv1", "ffv1", ".mkv")],
)
def test_codec_and_fps_options_apply_to_frame_directory_input(tmp_path, passthrough, codec_option, codec, suffix):
    output_path = passthrough(
        write_frames(tmp_path / "in", [load_photo_crop()] * 6),
        None,
        "--codec",
        codec_option,
        "--fps",
        "59.94",
        "--end",
        0.05,
    )
    info = find_single_source(output_path).info
    assert (output_path.suffix, info.codec) == (suffix, codec) and info.frame_rate == pytest.approx(
        60000 / 1001, abs=1e-3
    )
    assert (
        len(read_all_frames(output_path)) == 3
        and measure_psnr(read_all_frames(output_path)[0].pixels, load_photo_crop()) > 33
    )


@pytest.mark.parametrize("name_template", ["{}.mp4", "{}.webm", "{}.jpg"])
def test_higher_quality_option_increases_file_size_and_psnr(tmp_path, passthrough, name_template):
    input_path = write_frames(tmp_path / "in", [load_photo_crop()])
    low_path, best_path = (
        passthrough(input_path, name_template.format(level), "--quality", level) for level in ("low", "best")
    )
    assert low_path.stat().st_size < best_path.stat().st_size
    low_psnr, best_psnr = (
        measure_psnr(read_all_frames(path)[0].pixels, load_photo_crop()) for path in (low_path, best_path)
    )
    assert low_psnr + 1 < best_psnr


def test_inapplicable_codec_and_fps_options_are_rejected(tmp_path, model):
    command = ["restore", write_clip(tmp_path / "a.mp4"), "--model", model]
    assert "write .mov or .mkv" in get_cli_error(*command, "-o", tmp_path / "b.mp4", "--codec", "prores")
    assert "at least 64 pixels" in get_cli_error(*command, "--codec", "hevc", "--crop", "0,0,34,18")
    assert "has timestamps" in get_cli_error(*command, "--fps", 50)


@pytest.mark.parametrize("output_name", ["b.mov", "b.mp4", "b.mkv"])
def test_date_and_title_are_copied_and_timecode_is_advanced_to_start(tmp_path, passthrough, output_name):
    output_path = passthrough(write_clip(tmp_path / "a.mov", metadata=TAGS), output_name, "--start", 0.2)
    assert find_single_source(output_path).info.tags == TAGS | {"timecode": "10:00:00:05"}


@pytest.mark.parametrize("output_name", ["b.avi", "b.mp4", "b.mkv"])
def test_non_utf8_title_is_preserved(tmp_path, passthrough, output_name):
    input_path = write_clip(tmp_path / "a.mkv", metadata={"title": "cafe"})
    input_path.write_bytes(input_path.read_bytes().replace(b"cafe", "café".encode("latin-1")))
    assert "café".encode("latin-1") in passthrough(input_path, output_name).read_bytes()


@given(st.integers(0, 10**6), st.integers(0, 10**6), st.sampled_from([30000, 60000]))
def test_drop_frame_timecode_is_additive_and_matches_elapsed_time(first_count, second_count, rate_numerator):
    frame_rate = Fraction(rate_numerator, 1001)
    timecode = advance_timecode(advance_timecode("00:00:00;00", first_count, frame_rate), second_count, frame_rate)
    assert timecode == advance_timecode("00:00:00;00", first_count + second_count, frame_rate)
    hours, minutes, seconds = map(int, timecode[:8].split(":"))
    assert 3600 * hours + 60 * minutes + seconds == pytest.approx((first_count + second_count) / frame_rate, abs=1.2)


@pytest.mark.parametrize("output_name", ["b.mkv", "b.mp4", "b.mov", "b.webm"])
def test_subtitles_and_chapters_are_shifted_by_start_option(tmp_path, passthrough, output_name):
    input_path = remux_video(
        write_clip(tmp_path / "a.mp4"), tmp_path / "a.mkv", configure_output=add_subtitle_and_chapters
    )
    with av.open(passthrough(input_path, output_name, "--start", 0.12)) as container:
        chapters = {
            chapter["metadata"]["title"]: float(chapter["start"] * chapter["time_base"])
            for chapter in container.chapters()
        }
        cue = next(container.demux(subtitles=0))
        assert chapters == pytest.approx({"near": 0, "far": 0.08}, abs=0.002)
        assert "range 4 km, é".encode() in bytes(cue)
        assert cue.pts == 0 and cue.duration * cue.time_base == Fraction(18, 100)


@pytest.mark.parametrize("output_name", ["b.avi", "b.gif", "frames"])
def test_streams_and_tags_unsupported_by_output_are_reported(tmp_path, passthrough, capsys, output_name):
    def add_metadata(container):
        container.metadata.update(TAGS)
        return add_subtitle_and_chapters(container)

    passthrough(
        remux_video(
            write_clip(tmp_path / "a.mp4", audio_codec="aac"), tmp_path / "a.mkv", configure_output=add_metadata
        ),
        output_name,
    )
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "left out" in line]
    assert all(word in line for word in ("subtitle", "chapters", "date")) and ("sound" in line) == (
        output_name != "b.avi"
    )


@pytest.mark.parametrize("codec", ["h264", "hevc", "prores"])
def test_hdr_mastering_data_is_preserved_or_reported_as_dropped(tmp_path, passthrough, capsys, codec):
    options = {"x264-params": f"mastering-display={MASTERING_DISPLAY}:cll=1000,400"}
    input_path = write_clip(tmp_path / "a.mov", pixel_format="yuv420p10le", encoder=options, **HDR_TAGS)
    info = find_single_source(passthrough(input_path, None, "--codec", codec)).info
    assert (info.color_trc, info.bit_depth) == (16, 10)
    assert ("HDR mastering data" in capsys.readouterr().err) == (codec == "prores")
    assert codec == "prores" or (info.mastering_display, info.light_levels) == (MASTERING_DISPLAY, "1000,400")


@pytest.mark.parametrize("transfer", [16, 18])
@pytest.mark.parametrize("output_name", ["b.png", "b.jpg"])
def test_still_from_hdr_video_maps_reference_gray_to_srgb_gray(tmp_path, passthrough, transfer, output_name):
    """ITU-R BT.2408 puts 18% gray at a 38% signal level in both PQ and HLG: 26 nits, with reference white at 203."""
    gray_card = np.full((64, 64, 3), 0.38 * 65535, np.uint16)
    input_path = write_clip(
        tmp_path / "a.mov", [gray_card] * 3, pixel_format="yuv420p10le", **HDR_TAGS | {"color_trc": transfer}
    )
    (still,) = read_all_frames(passthrough(input_path, output_name, "--still"))
    assert still.icc and still.rgb.mean() == pytest.approx(1.055 * (26 / 203) ** (1 / 2.4) - 0.055, abs=0.01)


def test_hdr_is_preserved_through_frame_directory_round_trip(tmp_path, passthrough):
    input_path = write_clip(tmp_path / "a.mov", pixel_format="yuv420p10le", **HDR_TAGS)
    output_path = passthrough(passthrough(input_path, "frames"), "b.mkv")
    assert (decode_video(output_path)[0].color_trc, decode_video(output_path)[0].color_primaries) == (16, 9)
    actual, expected = (convert_to_srgb(read_all_frames(path)[0]).pixels for path in (output_path, input_path))
    assert measure_psnr(actual, expected) > 40


@pytest.mark.parametrize("output_name", ["b.mov", "b.mkv", "b.webm", "frames", "b.mp4"])
def test_video_alpha_is_preserved_or_reported_as_dropped(tmp_path, passthrough, capsys, output_name):
    pixels = np.dstack([load_photo_crop(), load_photo_crop()[..., 1]])
    frame = read_all_frames(passthrough(write_clip(tmp_path / "a.mov", [pixels] * 3, "qtrle", "argb"), output_name))[0]
    assert ("transparency" in capsys.readouterr().err) == (output_name == "b.mp4")
    assert output_name == "b.mp4" or measure_psnr(frame.alpha, pixels[..., 3]) > 35


def test_gif_round_trip_preserves_transparency(tmp_path, passthrough):
    pixels = np.dstack([load_photo_crop(), np.where(load_photo_crop()[..., 0] > 128, 255, 0).astype("u1")])
    output_path = passthrough(
        passthrough(write_clip(tmp_path / "a.mov", [pixels] * 3, "qtrle", "argb"), "b.gif"), "c.gif"
    )
    np.testing.assert_array_equal([frame.alpha[..., 0] for frame in read_all_frames(output_path)], [pixels[..., 3]] * 3)


@pytest.mark.parametrize(
    ("output_name", "bit_depth"), [("b.png", 16), ("b.tif", 16), ("b.fits", 16), ("b.jpg", 8), ("b.webp", 8)]
)
def test_stacked_still_is_16_bit_if_output_format_supports_it(tmp_path, passthrough, output_name, bit_depth):
    noisy_frames = np.clip(load_photo_crop() + np.random.default_rng(0).normal(0, 3, (10, 64, 96, 3)), 0, 255).astype(
        "u1"
    )
    (still,) = read_all_frames(passthrough(write_frames(tmp_path / "in", noisy_frames), output_name, "--still"))
    assert 8 * still.pixels.itemsize == bit_depth and (bit_depth == 8 or len(np.unique(still.pixels)) > 1000)
