"""TIFF color models, page layouts and axis metadata."""

import numpy as np
import pytest
import tifffile
from fixtures import get_cli_error, load_photo_crop, measure_psnr, read_all_frames
from PIL import Image

from realatm.media.image.formats import read_image

RGB_FRAMES = np.stack([load_photo_crop(left=160 + offset) for offset in range(4)]) * np.uint16(257)  # (T, H, W, C)
RGB_PLANES = RGB_FRAMES.transpose(0, 3, 1, 2)  # (T, C, H, W)


def write_labeled_stack(path, planes, metadata_format, axes):
    tifffile.imwrite(path, planes, photometric="minisblack", metadata={"axes": axes}, **{metadata_format: True})
    return path


@pytest.mark.parametrize(
    "variant",
    ["miniswhite", "premultiplied", "thumbnail first", "thumbnail last", "planar", "palette", "12-bit", "extra sample"],
)
def test_tiff_storage_variants_decode_to_the_same_image(tmp_path, variant):
    rgb, thumbnail, half_alpha = RGB_FRAMES[0], load_photo_crop()[::8, ::8], np.full((64, 96, 1), 32768, "u2")
    expected = rgb[..., 0] if variant in ("miniswhite", "palette") else rgb
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        if variant == "miniswhite":
            writer.write(65535 - rgb[..., 0], photometric="miniswhite")
        elif variant == "premultiplied":
            writer.write(np.dstack([rgb // 2, half_alpha]), extrasamples=["assocalpha"])
        elif variant == "thumbnail first":
            writer.write(thumbnail, subfiletype=1)
            writer.write(rgb)
        elif variant == "thumbnail last":
            writer.write(rgb, compression="lzw")
            writer.write(thumbnail)
        elif variant == "planar":
            writer.write(np.moveaxis(rgb, 2, 0), photometric="rgb", planarconfig="separate")
        elif variant == "palette":
            writer.write(65535 - rgb[..., 0], colormap=np.tile(np.arange(65536, dtype="u2")[::-1], (3, 1)))
        elif variant == "12-bit":
            writer.write(rgb >> 4, bitspersample=12)
        else:
            writer.write(np.dstack([rgb, half_alpha]), extrasamples=["unspecified"])
    (frame,) = read_all_frames(tmp_path / "a.tif")
    assert measure_psnr(frame.pixels, expected) > 70
    assert (frame.alpha is not None) == (variant == "premultiplied")


@pytest.mark.parametrize("mode", ["1", "P", "CMYK", "YCbCr"])
def test_pages_in_other_color_models_match_pillow_rgb_conversion(tmp_path, mode):
    pages = [Image.fromarray(load_photo_crop(left=left)).convert(mode) for left in (160, 165)]
    pages[0].save(tmp_path / "a.tif", save_all=True, append_images=pages[1:], compression="tiff_lzw")
    for frame, page in zip(read_all_frames(tmp_path / "a.tif"), pages, strict=True):
        assert measure_psnr(frame.pixels, np.asarray(page.convert("RGB"))) > 40


@pytest.mark.parametrize(
    ("metadata_format", "axes"),
    [("imagej", "CYX"), ("imagej", "TCYX"), ("imagej", "ZCYX"), ("ome", "TCYX"), ("ome", "CTYX"), ("shaped", "TCYX")],
)
def test_three_channel_pages_are_read_as_rgb(tmp_path, passthrough, metadata_format, axes):
    planes = {"CYX": RGB_PLANES[0], "CTYX": RGB_PLANES.swapaxes(0, 1)}.get(axes, RGB_PLANES)
    input_path = write_labeled_stack(tmp_path / "a.tif", planes, metadata_format, axes)
    actual = [frame.pixels for frame in read_all_frames(passthrough(input_path))]
    np.testing.assert_array_equal(actual, RGB_FRAMES[: 1 if axes == "CYX" else 4])


def test_three_gdal_bands_are_read_as_rgb(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RGB_PLANES[0], photometric="minisblack", planarconfig="separate")
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif").pixels, RGB_FRAMES[0])


@pytest.mark.parametrize("metadata_format", ["imagej", "ome"])
@pytest.mark.parametrize(
    ("axes", "shape", "expected"),
    [("CYX", (2,), "channel=2"), ("TCYX", (3, 4), "channel=4"), ("TZYX", (2, 3), "depth=3")],
)
def test_planes_that_are_not_one_time_series_are_rejected(tmp_path, model, metadata_format, axes, shape, expected):
    gray = load_photo_crop()[..., 1]
    planes = np.broadcast_to(gray, (*shape, *gray.shape))
    input_path = write_labeled_stack(tmp_path / "a.tif", planes, metadata_format, axes)
    assert expected in get_cli_error("restore", input_path, "--model", model)


def test_plane_axis_option_overrides_channel_label(tmp_path, passthrough):
    tifffile.imwrite(tmp_path / "a.tif", RGB_PLANES[:, 1], imagej=True)  # tifffile labels the first axis as channels
    actual = tifffile.imread(passthrough(tmp_path / "a.tif", None, "--plane-axis", "time"))
    np.testing.assert_array_equal(actual, RGB_PLANES[:, 1])


def test_rgb_pages_with_default_channel_label_are_read_as_frames(tmp_path, passthrough, capsys):
    tifffile.imwrite(tmp_path / "a.tif", RGB_FRAMES, ome=True)
    np.testing.assert_array_equal(tifffile.imread(passthrough(tmp_path / "a.tif")), RGB_FRAMES)
    assert "channel axis was read as time" in capsys.readouterr().err


def test_separate_ome_images_are_not_concatenated(tmp_path, passthrough, capsys):
    with tifffile.TiffWriter(tmp_path / "a.tif", ome=True) as writer:
        for channel in range(2):
            writer.write(RGB_PLANES[:, channel], photometric="minisblack", metadata={"axes": "TYX"})
    np.testing.assert_array_equal(tifffile.imread(passthrough(tmp_path / "a.tif")), RGB_PLANES[:, 0])
    assert "further OME images" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options", [{"imagej": True, "truncate": True}, {"volumetric": True, "tile": (16, 16)}], ids=["truncated", "volume"]
)
def test_stack_stored_in_a_single_page_is_rejected(tmp_path, model, options):
    tifffile.imwrite(tmp_path / "a.tif", RGB_PLANES[:, 0], photometric="minisblack", **options)
    assert "unsupported" in get_cli_error("restore", tmp_path / "a.tif", "--model", model)
