"""Detection and deinterlacing of combed video that is flagged as progressive."""

import os
from concurrent.futures import ThreadPoolExecutor

import av
import cv2
import numpy as np
import pytest
from fixtures import get_cli_error, load_photo_crop, measure_psnr, read_all_frames, run_cli, write_clip
from video_fixtures import decode_video, make_panning_frames

from realatm.media.video.combing import flag_combed_frames


def weave_fields(fields, field_order="tff"):
    """Return interlaced frames, each with alternate rows from two consecutive images of ``fields``."""
    is_first_field = np.arange(len(fields[0]))[:, None, None] % 2 == (field_order == "bff")
    return [np.where(is_first_field, first, second) for first, second in zip(fields[::2], fields[1::2], strict=True)]


def assert_deinterlaced(frames, fields, field_order="tff"):
    """Assert that each of ``frames`` matches the image of its first field at least 3 dB better than its input does."""
    for frame, interlaced_frame, expected in zip(frames, weave_fields(fields, field_order), fields[::2], strict=True):
        assert measure_psnr(frame.pixels, expected) > measure_psnr(interlaced_frame, expected) + 3


@pytest.mark.parametrize("field_order", ["tff", "bff"])
@pytest.mark.parametrize("frame_count", [5, 20])
@pytest.mark.parametrize(
    ("codec", "pixel_format"), [("ffv1", "bgr0"), ("libx264", "yuv420p"), ("ffv1", "yuv422p10le"), ("ffv1", "gray")]
)
def test_combed_video_flagged_as_progressive_is_deinterlaced(
    tmp_path, passthrough, capsys, field_order, frame_count, codec, pixel_format
):
    fields = [field[..., [1, 1, 1]] for field in make_panning_frames(2 * frame_count)]
    input_path = write_clip(tmp_path / "a.mkv", weave_fields(fields, field_order), codec, pixel_format, color_range=2)
    output_path = passthrough(input_path)
    assert capsys.readouterr().err.count("deinterlaced") == 1
    assert [frame.time for frame in decode_video(output_path)] == [frame.time for frame in decode_video(input_path)]
    assert_deinterlaced(read_all_frames(output_path), fields, field_order)


def test_only_combed_segment_of_clip_is_deinterlaced(tmp_path):
    fields, progressive = make_panning_frames(40), make_panning_frames(30)
    frames = read_all_frames(
        write_clip(tmp_path / "a.mkv", progressive + weave_fields(fields) + progressive, "ffv1", "bgr0")
    )
    assert_deinterlaced(frames[31:49], fields[2:-2])
    np.testing.assert_array_equal([frame.pixels for frame in frames[:26]], progressive[:26])
    np.testing.assert_array_equal([frame.pixels for frame in frames[-15:]], progressive[-15:])


def test_combed_video_from_pipe_is_deinterlaced(tmp_path, model):
    fields = make_panning_frames(40)
    clip = write_clip(tmp_path / "a.y4m", weave_fields(fields), "rawvideo")
    os.mkfifo(input_path := tmp_path / "in")
    with ThreadPoolExecutor() as executor:
        executor.submit(input_path.write_bytes, clip.read_bytes())
        run_cli("restore", input_path, "-o", tmp_path / "b.mkv", "--model", model, "--amount", 0)
    assert_deinterlaced(read_all_frames(tmp_path / "b.mkv"), fields)


@pytest.mark.parametrize(("is_combed", "max_latency"), [(False, 0), (True, 8)])
def test_live_combing_detection_has_bounded_initial_latency(is_combed, max_latency):
    frames = weave_fields(make_panning_frames(40)) if is_combed else make_panning_frames(20)
    video_frames = iter([av.VideoFrame.from_ndarray(frame) for frame in frames])
    unread_counts = [video_frames.__length_hint__() for _ in flag_combed_frames(video_frames, is_live=True)]
    latencies = np.arange(20)[::-1] - unread_counts
    assert latencies.max() <= max_latency and not latencies[max_latency:].any()


def test_truncated_combed_video_is_readable_up_to_suggested_end(tmp_path, passthrough, model):
    input_path = write_clip(tmp_path / "a.y4m", weave_fields(make_panning_frames(40)), "rawvideo")
    input_path.write_bytes(input_path.read_bytes()[:-100])
    end_seconds = get_cli_error("restore", input_path, "--model", model).split()[-1]
    assert len(read_all_frames(passthrough(input_path, "b.mp4", "--end", end_seconds))) == 18


def make_progressive_pattern(name):
    """Return progressive frames that resemble combing: noise, or vertically scrolling text or stripes."""
    rng, rows = np.random.default_rng(0), np.arange(600)[:, None, None]
    if name.endswith("noise"):
        shape = (100, 64, 1, 1) if name == "row noise" else (100, 64, 96, 3)
        return list((load_photo_crop() + rng.normal(0, 10, shape)).clip(0, 255).astype("u1"))
    image = np.zeros((600, 96, 3), "u1")
    if name == "text":
        for baseline in range(16, 600, 20):
            cv2.putText(image, "THE EFFECT", (2, baseline), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255, 255, 255))
    else:
        period = int(name[-1])
        image[:] = 200 * (rows % period < period // 2)
    return [image[step * index :][:64] for step in (1, 2, 4) for index in range(24)]


@pytest.mark.parametrize("name", ["noise", "row noise", "text", "stripes 2", "stripes 3", "stripes 4", "stripes 8"])
def test_progressive_patterns_are_not_deinterlaced(tmp_path, name):
    expected = make_progressive_pattern(name)
    frames = read_all_frames(write_clip(tmp_path / "a.mkv", expected, "ffv1", "bgr0"))
    np.testing.assert_array_equal([frame.pixels for frame in frames], expected)
