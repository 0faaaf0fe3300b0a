"""Sample types and value ranges of TIFF stacks and FITS cubes."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
from astropy.io import fits
from fixtures import load_photo_crop, read_all_frames
from hypothesis import given
from hypothesis import strategies as st

from realatm.media.frame import Frame
from realatm.media.image.formats import write_pages

IMAGE_SIZES = st.integers(4, 20)
MULTIPAGE_SUFFIXES = st.sampled_from([".tif", ".fits"])


def read_samples(path):
    return tifffile.imread(path) if path.suffix == ".tif" else fits.getdata(path)


def write_samples(path, samples):
    if path.suffix == ".tif":
        tifffile.imwrite(path, samples, photometric="minisblack")
    else:
        fits.writeto(path, samples)


@given(
    stack_shape=st.sampled_from([(), (2,), (5,)]),
    height=IMAGE_SIZES,
    width=IMAGE_SIZES,
    dtype=st.sampled_from(["u1", "u2", "i2", "i4", "u4", "f4", "f8"]),
    peak=st.sampled_from([1e-9, 1, 250, 30_000]),
    has_negatives=st.booleans(),
    suffix=MULTIPAGE_SUFFIXES,
)
def test_round_trip_preserves_dtype_and_value_range(stack_shape, height, width, dtype, peak, has_negatives, suffix):
    min_value = -peak / 3 if has_negatives and dtype[0] != "u" else 0
    max_value = min(peak, 255) if dtype == "u1" else peak
    expected = np.random.default_rng(0).uniform(min_value, max_value, (*stack_shape, height, width)).astype(dtype)
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, f"a{suffix}"), Path(directory, f"b{suffix}")
        write_samples(input_path, expected)
        frames = read_all_frames(input_path)
        assert len(frames) == np.prod(stack_shape)
        assert all(0 <= frame.rgb.min() <= frame.rgb.max() <= 1 for frame in frames)
        write_pages(output_path, frames, len(frames))
        actual = np.array(read_samples(output_path))
    assert actual.dtype.name == expected.dtype.name
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6 * peak)


@given(st.integers(1, 4), IMAGE_SIZES, IMAGE_SIZES, st.sampled_from([1, 3]), MULTIPAGE_SUFFIXES)
def test_uint16_clip_round_trip_is_lossless(frame_count, height, width, channel_count, suffix):
    expected = np.random.default_rng(0).integers(65536, size=(frame_count, height, width, channel_count), dtype="u2")
    with tempfile.TemporaryDirectory() as directory:
        write_pages(path := Path(directory, f"a{suffix}"), map(Frame, expected), frame_count)
        np.testing.assert_array_equal([frame.pixels for frame in read_all_frames(path)], expected, strict=True)


def test_float_frames_in_a_directory_use_one_value_range(tmp_path, passthrough):
    gray, directory = load_photo_crop()[..., 1], tmp_path / "input"
    directory.mkdir()
    for index, gain in enumerate([3, 5, 9]):
        tifffile.imwrite(directory / f"{index}.tif", gray * np.float32(gain))
    means = [frame.pixels.mean() for frame in read_all_frames(directory)]
    assert means[2] == pytest.approx(3 * means[0])
    np.testing.assert_allclose(tifffile.imread(passthrough(directory) / "1.tif"), gray * 5.0, atol=0.01)
