"""Irregular containers: trimmed, concatenated or truncated files, timestamp offsets and uncommon formats."""

import av
import numpy as np
import pytest
from fixtures import get_cli_error, load_photo_crop, measure_psnr, read_all_frames, write_clip
from video_fixtures import decode_video, detect_beep_timestamps, make_panning_frames, remux_video

from realatm.media.sources import find_single_source
from realatm.media.video import decoding

OPEN_GOP_OPTIONS = {"x264-params": "open-gop=1:scenecut=0:keyint=12:min-keyint=12:b-adapt=0"}


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_stream_copy_trimmed_clip_yields_every_decodable_frame(tmp_path, passthrough, suffix):
    original_path = write_clip(tmp_path / "original.mp4", make_panning_frames(48), encoder=OPEN_GOP_OPTIONS)
    keyframe_count = 0

    def is_after_first_gop(packet):
        nonlocal keyframe_count
        keyframe_count += packet.is_keyframe
        return keyframe_count > 1

    offset_seconds = -0.7 if suffix == ".mp4" else 0
    trimmed_path = remux_video(
        original_path, tmp_path / f"trimmed{suffix}", offset_seconds, packet_filter=is_after_first_gop
    )
    assert len(read_all_frames(passthrough(trimmed_path))) == len(decode_video(trimmed_path)) >= 30


@pytest.mark.parametrize("second_offset_seconds", [0, 500])
def test_concatenated_recordings_get_continuous_video_and_audio_timestamps(
    tmp_path, passthrough, second_offset_seconds
):
    first_path = write_clip(tmp_path / "first.ts", make_panning_frames(25), audio_codec="aac")
    second_path = remux_video(first_path, tmp_path / "second.ts", second_offset_seconds)
    (tmp_path / "concatenated.ts").write_bytes(first_path.read_bytes() + second_path.read_bytes())
    output_path = passthrough(tmp_path / "concatenated.ts", "out.mp4")
    timestamps = [frame.time for frame in decode_video(output_path)]
    assert len(timestamps) == 50 and timestamps[-1] < 2.1
    assert detect_beep_timestamps(output_path) == pytest.approx([timestamps[0] + 0.2, timestamps[25] + 0.2], abs=0.03)


def test_truncated_transport_stream_error_suggests_a_valid_end_option(tmp_path, passthrough, model):
    path = write_clip(tmp_path / "a.ts", make_panning_frames(), frame_rate=30)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 9 // 10 // 188 * 188 + 50])
    message = get_cli_error("restore", path, "--model", model)
    assert "last packet is partial" in message
    assert len(read_all_frames(passthrough(path, "out.mp4", "--end", message.split()[-1]))) > 15


@pytest.mark.parametrize("suffix", [".mkv", ".avi"])
def test_frames_skipped_by_the_demuxer_are_reported_as_corruption(tmp_path, model, suffix):
    path = write_clip(tmp_path / f"a{suffix}", make_panning_frames(), "mjpeg", "yuvj420p", color_range=2)
    with av.open(path) as container:
        offset = [packet.pos for packet in container.demux()][12]
    data = bytearray(path.read_bytes())
    data[offset - 8 : offset] = bytes(8)  # the frame's header
    path.write_bytes(data)
    assert "corrupt" in get_cli_error("restore", path, "--model", model)


def test_inaccurate_declared_duration_is_accepted(tmp_path, passthrough):
    data = bytearray(write_clip(tmp_path / "a.mkv").read_bytes())
    offset = data.index(bytes.fromhex("448988")) + 3  # the value of Matroska's Duration element
    data[offset : offset + 8] = np.array(900, ">f8").tobytes()
    (tmp_path / "a.mkv").write_bytes(data)
    assert len(read_all_frames(passthrough(tmp_path / "a.mkv"))) == 10


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [(".h264", "libx264"), (".mxf", "mpeg2video"), (".m2v", "mpeg2video"), (".flv", "libx264"), (".y4m", "rawvideo")],
)
def test_uncommon_containers_and_elementary_streams_are_decoded(tmp_path, passthrough, suffix, codec):
    input_path = write_clip(tmp_path / f"a{suffix}", codec=codec, bit_rate=4_000_000)
    output_path = passthrough(input_path, "out.mp4")
    assert [frame.time for frame in decode_video(output_path)] == pytest.approx(np.arange(10) / 25)
    assert measure_psnr(read_all_frames(output_path)[0].pixels, load_photo_crop()) > 30


def test_open_error_distinguishes_unsupported_format_from_missing_index(tmp_path, model):
    (tmp_path / "a.braw").write_bytes(bytes(range(256)))
    assert "(.braw) is unsupported" in get_cli_error("restore", tmp_path / "a.braw", "--model", model)
    (tmp_path / "b.mp4").write_bytes(write_clip(tmp_path / "b.mp4").read_bytes()[:2000])
    assert "index is missing" in get_cli_error("restore", tmp_path / "b.mp4", "--model", model)


@pytest.mark.parametrize("output_name", ["out.mkv", "out.mp4"])
def test_start_timestamp_offset_is_removed(tmp_path, passthrough, output_name):
    output_path = passthrough(
        remux_video(write_clip(tmp_path / "a.mp4", audio_codec="aac"), tmp_path / "late.ts", 36_000), output_name
    )
    with av.open(output_path) as container:
        assert container.duration / av.time_base == pytest.approx(0.4, abs=0.05)
    assert decode_video(output_path)[0].time == 0 and detect_beep_timestamps(output_path) == pytest.approx(
        [0.2], abs=0.01
    )


@pytest.mark.parametrize("delayed_stream_type", ["video", "audio", None])
def test_avi_keeps_audio_synchronized_with_variable_frame_rate_and_stream_delay(
    tmp_path, passthrough, delayed_stream_type
):
    timestamps_ms = [0, 40, 80, 100, 120, 140, 400, 440, 480, 520]
    input_path = write_clip(tmp_path / "a.mkv", timestamps_ms=timestamps_ms, audio_codec="flac")
    input_path = remux_video(input_path, tmp_path / "b.mkv", 0.4, stream_types=[delayed_stream_type])
    output_path = passthrough(input_path, "out.avi")
    actual_offsets = (
        np.array([frame.time for frame in decode_video(output_path)][-10:]) - detect_beep_timestamps(output_path)[0]
    )
    expected_offsets = [frame.time - detect_beep_timestamps(input_path)[0] for frame in decode_video(input_path)]
    assert actual_offsets == pytest.approx(expected_offsets, abs=0.011)


@pytest.mark.parametrize(
    ("input_name", "audio_codec", "layout", "output_name"),
    [
        ("a.ts", "ac3", "5.1(side)", "b.webm"),
        ("a.mkv", "libopus", "mono", "b.mov"),
        ("a.mkv", "flac", "stereo", "b.mov"),
    ],
)
def test_audio_is_transcoded_if_container_does_not_support_its_codec(
    tmp_path, passthrough, input_name, audio_codec, layout, output_name
):
    output_path = passthrough(write_clip(tmp_path / input_name, audio_codec=audio_codec, layout=layout), output_name)
    assert detect_beep_timestamps(output_path)[0] - decode_video(output_path)[0].time == pytest.approx(0.2, abs=0.01)
    with av.open(output_path) as container:
        assert container.streams.audio[0].codec_context.channels == av.AudioLayout(layout).nb_channels


def test_gif_output_drops_no_frames_of_high_frame_rate_video(tmp_path, passthrough, capsys):
    assert len(decode_video(passthrough(write_clip(tmp_path / "a.mp4", frame_rate=240), "b.gif"))) == 10
    assert "more slowly" in capsys.readouterr().err


def test_interlaced_video_is_deinterlaced(tmp_path, passthrough, capsys):
    fields = make_panning_frames(20)
    interlaced_frames = [
        np.where(np.arange(64)[:, None, None] % 2, fields[index], fields[index + 1]) for index in range(0, 20, 2)
    ]
    input_path = write_clip(tmp_path / "a.mp4", interlaced_frames, encoder={"x264-params": "bff=1"})
    frames = read_all_frames(passthrough(input_path))
    assert (
        len(frames) == 10
        and measure_psnr(frames[4].pixels, fields[8]) > measure_psnr(interlaced_frames[4], fields[8]) + 5
    )
    assert capsys.readouterr().err.count("deinterlaced") == 1


def test_untagged_hd_video_is_read_as_bt709_even_when_cropped(tmp_path, passthrough):
    color = np.array([200, 60, 30], np.uint8)
    input_path = write_clip(tmp_path / "a.y4m", [np.tile(color, (720, 1280, 1))] * 2, "rawvideo", colorspace=1)
    for path in (input_path, passthrough(input_path, "b.mp4", "--crop", "0,0,32,32")):
        np.testing.assert_allclose(read_all_frames(path)[0].pixels[9, 9], color, atol=2)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts", ".avi"])
def test_seeking_skips_most_frames_and_matches_sequential_read(tmp_path, monkeypatch, suffix):
    input_path = write_clip(tmp_path / f"a{suffix}", make_panning_frames(50) * 4, encoder=OPEN_GOP_OPTIONS)
    source = find_single_source(input_path)
    all_pixels, calls = [frame.pixels for frame in source.read_frames()], []
    record_progress = decoding.Decoder._record_progress  # called once per decoded frame
    monkeypatch.setattr(decoding.Decoder, "_record_progress", lambda *args: calls.append(record_progress(*args)))
    for index in (165, 167, 168, 169):
        calls.clear()
        actual_pixels = [frame.pixels for frame in source.read_frames(index / 25, (index + 3) / 25)]
        assert len(calls) < 40
        np.testing.assert_array_equal(actual_pixels, all_pixels[index : index + 3])
