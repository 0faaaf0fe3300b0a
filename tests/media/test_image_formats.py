"""Round trips, bit depth, orientation and size limits of the single-frame image formats."""

import tempfile
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from fixtures import get_cli_error, load_photo_crop, measure_psnr, read_all_frames, run_cli
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps, PngImagePlugin
from PIL.ExifTags import Base

from realatm.media.frame import Frame
from realatm.media.image.formats import read_image, write_image

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@given(
    height=st.integers(1, 20),
    width=st.integers(1, 20),
    channel_count=st.sampled_from([1, 3]),
    has_alpha=st.booleans(),
    dtype=st.sampled_from(["u1", "u2"]),
    suffix=st.sampled_from([".png", ".tif"]),
)
def test_lossless_formats_preserve_pixels_alpha_and_icc_profile(height, width, channel_count, has_alpha, dtype, suffix):
    samples = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(height, width, 4), dtype=dtype)
    expected = Frame(samples[..., :channel_count], samples[..., 3:] if has_alpha else None, SRGB_PROFILE)
    with tempfile.TemporaryDirectory() as directory:
        write_image(path := Path(directory, f"a{suffix}"), expected)
        actual = read_image(path)
    np.testing.assert_array_equal(actual.pixels, expected.pixels, strict=True)
    np.testing.assert_array_equal(actual.alpha, expected.alpha)
    assert actual.icc == SRGB_PROFILE


@given(st.integers(1, 70), st.integers(1, 70), st.booleans(), st.sampled_from([".heic", ".avif", ".webp", ".jfif"]))
def test_lossy_formats_preserve_shape_and_exceed_33_db_psnr(height, width, has_alpha, suffix):
    pixels = load_photo_crop(height, width)
    expected = Frame(pixels, pixels[..., :1] | 1 if has_alpha and suffix != ".jfif" else None)
    with tempfile.TemporaryDirectory() as directory:
        write_image(path := Path(directory, f"a{suffix}"), expected)
        (actual,) = read_all_frames(path)
    assert actual.samples.shape == expected.samples.shape
    assert measure_psnr(actual.pixels, pixels) > 33
    assert expected.alpha is None or measure_psnr(actual.alpha, expected.alpha) > 33


@pytest.mark.parametrize("file_name", ["a.png", "lzw.tif", "a.pgm"])
def test_16_bit_files_written_by_opencv_are_copied_losslessly(tmp_path, model, file_name):
    expected = np.random.default_rng(0).integers(65536, size=(9, 11, 1 if "pgm" in file_name else 3), dtype="u2")
    cv2.imwrite(str(tmp_path / file_name), expected)
    run_cli("restore", tmp_path / file_name, "--model", model, "--amount", 0)
    (output_path,) = tmp_path.glob("*restored*")
    actual = np.atleast_3d(cv2.imread(str(output_path), cv2.IMREAD_UNCHANGED))
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("suffix", [".heic", ".avif"])
def test_10_bit_heif_and_avif_retain_more_than_8_bits(tmp_path, passthrough, suffix):
    ramp = np.linspace(20000, 24000, 64).astype("u2")[None, :, None] * np.ones((64, 1, 3), "u2")
    if suffix == ".heic":
        pillow_heif.from_bytes("RGB;16", (64, 64), ramp.tobytes()).save(tmp_path / "a.heic", quality=-1)
    else:
        (tmp_path / "a.avif").write_bytes(imagecodecs.avif_encode(ramp >> 6, 100, bitspersample=10))
    pixels = read_image(passthrough(tmp_path / f"a{suffix}")).pixels
    assert len(np.unique(pixels)) > 35
    assert measure_psnr(pixels, ramp) > 55


@pytest.mark.parametrize(
    ("mode", "suffix", "expected_mode"),
    [
        ("L", ".JPG", "L"),
        ("RGB", ".jpeg", "RGB"),
        ("CMYK", ".jpg", "RGB"),
        ("CMYK", ".tif", "RGB"),
        ("P", ".png", "RGB"),
        ("P", ".bmp", "RGB"),
        ("RGBA", ".webp", "RGBA"),
        ("LA", ".png", "LA"),
        ("L", ".pgm", "L"),
    ],
)
def test_pillow_modes_are_converted_to_grayscale_or_rgb_preserving_alpha(tmp_path, model, mode, suffix, expected_mode):
    has_alpha = "A" in mode
    rgba_image = Image.fromarray(np.dstack([load_photo_crop(), load_photo_crop()[..., 0] | 1]))
    image = rgba_image.convert(mode if has_alpha else "RGB").convert(mode)
    image.save(tmp_path / f"a{suffix}", **({} if suffix == ".tif" else {"quality": 95}))
    run_cli("restore", tmp_path / f"a{suffix}", "--model", model, "--amount", 0)
    with Image.open(tmp_path / f"a_restored{suffix}") as output:
        assert output.mode == expected_mode
        assert measure_psnr(np.asarray(output.convert("RGB")), np.asarray(image.convert("RGB"))) > 35
        assert not has_alpha or output.getchannel("A").tobytes() == image.getchannel("A").tobytes()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_png_and_tiff_orientation_is_applied_once(tmp_path, model, orientation):
    pixels, exif = load_photo_crop(6, 9), Image.Exif()
    exif[Base.Orientation], exif[Base.Make] = orientation, "Maker"
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
    Image.fromarray(pixels).save(tmp_path / "uint8.tif", exif=exif)
    orientation_tag = (Base.Orientation.value, "H", 1, orientation)
    tifffile.imwrite(tmp_path / "uint16.tif", pixels * np.uint16(257), extratags=[orientation_tag])
    expected = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "a.png")))
    run_cli("restore", tmp_path / "a.png", "--model", model, "--amount", 0)
    with Image.open(tmp_path / "a_restored.png") as output:
        np.testing.assert_array_equal(ImageOps.exif_transpose(output), expected)
        assert output.getexif()[Base.Make] == "Maker"
    np.testing.assert_array_equal(read_image(tmp_path / "uint8.tif").pixels, expected)
    np.testing.assert_array_equal(read_image(tmp_path / "uint16.tif").pixels // 257, expected)


@pytest.mark.parametrize("suffix", [".heic", ".avif"])
def test_heif_and_avif_orientation_is_applied_once(tmp_path, passthrough, suffix):
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[Base.Orientation], exif[Base.Make] = 6, "Maker"
    Image.fromarray(load_photo_crop()).save(tmp_path / f"a{suffix}", exif=exif.tobytes(), quality=95)
    frame = read_image(passthrough(tmp_path / f"a{suffix}"))
    assert measure_psnr(frame.pixels, np.rot90(load_photo_crop(), -1)) > 33
    assert b"Maker" in frame.exif


def test_tiled_heif_with_jpeg_suffix_is_read_as_one_image(tmp_path, passthrough):
    expected, input_path = load_photo_crop(128, 192), tmp_path / "a.jpg"
    pillow_heif.from_pillow(Image.fromarray(expected)).save(input_path, quality=95, tile_size=64)
    assert b"grid" in input_path.read_bytes()
    assert measure_psnr(read_image(passthrough(input_path, "b.png")).pixels, expected) > 33


def test_image_with_unknown_suffix_is_detected_by_content(tmp_path, passthrough):
    Image.fromarray(load_photo_crop()).save(tmp_path / "a.jpg_large", "JPEG")
    assert passthrough(tmp_path / "a.jpg_large").name == "a_restored.png"


def test_output_format_without_required_bit_depth_or_alpha_is_rejected(tmp_path, model):
    write_image(tmp_path / "uint16.png", Frame(load_photo_crop() * np.uint16(257)))
    write_image(tmp_path / "rgba.png", Frame(load_photo_crop(), load_photo_crop()[..., :1]))
    options = ("-o", tmp_path / "a.jpg", "--model", model)
    assert "16 bits" in get_cli_error("restore", tmp_path / "uint16.png", *options)
    assert "transparency" in get_cli_error("restore", tmp_path / "rgba.png", *options)


def test_oversized_image_is_rejected_before_decoding(tmp_path, model):
    for size in (13_000, 60_000):
        with (tmp_path / "oversized.png").open("wb") as file:
            file.write(b"\x89PNG\r\n\x1a\n")
            PngImagePlugin.putchunk(file, b"IHDR", size.to_bytes(4) * 2 + bytes([8, 2, 0, 0, 0]))
            PngImagePlugin.putchunk(file, b"IDAT", b"")
        assert "limit of 150 megapixels" in get_cli_error("restore", tmp_path / "oversized.png", "--model", model)
