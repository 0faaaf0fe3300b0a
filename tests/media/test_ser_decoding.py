"""Sample formats and timestamps of SER files."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from fixtures import load_photo_crop, measure_psnr, read_all_frames
from hypothesis import given
from hypothesis import strategies as st
from video_fixtures import decode_video, write_ser

GRAY_IMAGE = load_photo_crop()[..., 1]
MONO_COLOR_ID, RGB_COLOR_ID, BGR_COLOR_ID = 0, 100, 101
START_TIMESTAMP_TICKS = 637135310450000000  # units of 100 ns; write_ser adds it to every timestamp


@given(
    bit_depth=st.integers(9, 16),
    byte_order=st.sampled_from("<>"),
    endianness_flag=st.integers(0, 1),
    is_msb_aligned=st.booleans(),
    color_id=st.sampled_from([MONO_COLOR_ID, RGB_COLOR_ID, BGR_COLOR_ID]),
)
def test_ser_is_decoded_at_any_bit_depth_and_byte_order(
    bit_depth, byte_order, endianness_flag, is_msb_aligned, color_id
):
    expected = load_photo_crop(32, 48)[..., : 1 if color_id == MONO_COLOR_ID else 3] / 256
    noise = np.random.default_rng(0).random((2, *expected.shape)) / 256
    samples = ((expected + noise) * 2**bit_depth).astype("u2") << (16 - bit_depth) * is_msb_aligned
    raw_samples = (samples[..., ::-1] if color_id == BGR_COLOR_ID else samples).astype(f"{byte_order}u2")
    with tempfile.TemporaryDirectory() as directory:
        frames = read_all_frames(write_ser(Path(directory, "a.ser"), raw_samples, color_id, bit_depth, endianness_flag))
    assert len(frames) == 2
    assert measure_psnr(frames[1].pixels, expected) > 40


def test_ser_trailer_timestamps_are_preserved(tmp_path, passthrough):
    timestamps_ms = np.array([0, 5, 10, 20, 25])
    input_path = write_ser(tmp_path / "a.ser", np.stack([GRAY_IMAGE] * 5), ticks=timestamps_ms * 10_000)
    assert [round(1000 * frame.time) for frame in decode_video(passthrough(input_path))] == list(timestamps_ms)


@pytest.mark.parametrize("variant", ["shuffled", "reversed", "repeated", "zero"])
def test_invalid_ser_timestamps_fall_back_to_constant_frame_rate(tmp_path, passthrough, capsys, variant):
    indices = np.arange(21)
    ticks = {
        "shuffled": np.r_[0, 1 + np.random.default_rng(0).permutation(19), 20] * 200_000,
        "reversed": indices[::-1] * 200_000,
        "repeated": indices // 2 * 400_000,
        "zero": np.where(indices % 7 == 3, -START_TIMESTAMP_TICKS, indices * 200_000),
    }[variant]
    input_path = write_ser(tmp_path / "a.ser", np.stack([GRAY_IMAGE] * len(indices)), ticks=ticks)
    np.testing.assert_allclose([frame.time for frame in decode_video(passthrough(input_path))], indices / 50, atol=1e-3)
    assert "timestamps" in capsys.readouterr().err
