"""No-data samples in TIFF and FITS files."""

import numpy as np
import pytest
import tifffile
from astropy.io import fits
from fixtures import add_turbulence, load_photo_crop, measure_psnr, run_cli

from realatm.media.image.formats import read_image, write_pages

GRAY_IMAGE = load_photo_crop()[..., 1]
NODATA_REGION = np.s_[20:26, 30:38]
GDAL_NODATA_TAG = 42113


def write_nodata_tiff(path, samples, tag):
    tifffile.imwrite(path, samples, photometric="minisblack", extratags=[(GDAL_NODATA_TAG, "s", 0, tag)] if tag else [])
    return path


@pytest.mark.parametrize(
    ("dtype", "value", "tag"),
    [
        ("f4", np.finfo("f4").min, ""),
        ("f4", np.finfo("f4").max, ""),
        ("f8", np.finfo("f8").min, "-1.7976931348623157e+308"),
        ("f8", np.finfo("f4").min, ""),
        ("f4", 9.96921e36, ""),
        ("f4", -np.inf, ""),
        ("f4", -99999, ""),
        ("f4", -999.9, "-999.9"),
        ("i2", -32768, "-32768"),
        ("u2", 65535, "65535"),
        ("u1", 0, "0"),
    ],
)
def test_nodata_samples_are_preserved_and_do_not_affect_valid_samples(tmp_path, dtype, value, tag):
    samples = (GRAY_IMAGE * 0.8 + 20).astype(dtype) * (1 if dtype == "u1" else 120)
    run_cli("restore", write_nodata_tiff(tmp_path / "complete.tif", samples, ""))
    samples[NODATA_REGION] = value
    run_cli("restore", write_nodata_tiff(tmp_path / "masked.tif", samples, tag))
    with tifffile.TiffFile(tmp_path / "masked_restored.tif") as tiff:
        actual = tiff.asarray()
        assert tiff.pages.first.tags.valueof("GDAL_NODATA", "") == tag
    np.testing.assert_array_equal(actual[NODATA_REGION], samples[NODATA_REGION], strict=True)
    expected = tifffile.imread(tmp_path / "complete_restored.tif").astype("f8")
    actual[NODATA_REGION] = expected[NODATA_REGION]
    assert np.abs(actual - expected).max() < 0.05 * np.ptp(expected)


def test_valid_samples_are_never_written_as_the_nodata_value(tmp_path):
    frame = read_image(write_nodata_tiff(tmp_path / "a.tif", GRAY_IMAGE | 1, "0"))
    write_pages(tmp_path / "b.tif", [frame.with_rgb(np.zeros((*GRAY_IMAGE.shape, 3), "f4"))], 1)
    assert (tifffile.imread(tmp_path / "b.tif") == 1).all()


def test_large_magnitude_measurements_are_not_detected_as_nodata(tmp_path):
    assert read_image(write_nodata_tiff(tmp_path / "a.tif", GRAY_IMAGE * 1e40, "")).missing is None


def test_nodata_mask_is_cropped_and_converted_to_png_alpha(tmp_path, passthrough, capsys):
    samples = GRAY_IMAGE | 1
    samples[NODATA_REGION] = 0
    input_path = write_nodata_tiff(tmp_path / "a.tif", samples, "0")
    np.testing.assert_array_equal(
        tifffile.imread(passthrough(input_path, "b.tif", "--crop", "8,4,64,48")), samples[4:52, 8:72]
    )
    np.testing.assert_array_equal(read_image(passthrough(input_path, "b.png")).alpha[..., 0] == 0, samples == 0)
    assert "no-data" in capsys.readouterr().err


def test_nodata_masks_are_preserved_per_frame_and_intersected_by_stacking(tmp_path):
    samples = np.stack(add_turbulence([load_photo_crop()] * 8, 1.0))[..., 1] * np.float32(3)
    run_cli("restore", write_nodata_tiff(tmp_path / "complete.tif", samples, ""), "--stack")
    samples[(slice(None), *NODATA_REGION)] = -9999
    for index, frame_samples in enumerate(samples):
        frame_samples[40:50, 10 * index : 10 * index + 10] = -9999
    input_path = write_nodata_tiff(tmp_path / "masked.tif", samples, "-9999")
    run_cli("restore", input_path, "-o", tmp_path / "clip.tif")
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "clip.tif") == -9999, samples == -9999)
    run_cli("restore", input_path, "--stack")
    stacked, expected = (tifffile.imread(tmp_path / f"{name}_restored.tif") for name in ("masked", "complete"))
    np.testing.assert_array_equal(stacked == -9999, (samples == -9999).all(axis=0))
    assert measure_psnr(stacked[40:50] / 765, expected[40:50] / 765) > 35


@pytest.mark.parametrize(("dtype", "value", "blank"), [("i2", -5, -5), ("u2", 0, -32768), ("u1", 0, 0), ("i4", 0, 0)])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_fits_with_blank_card_preserves_integer_dtype(tmp_path, passthrough, dtype, value, blank, is_compressed):
    samples = (GRAY_IMAGE | 1).astype(dtype)
    samples[NODATA_REGION] = value
    hdu = (fits.CompImageHDU if is_compressed else fits.ImageHDU)(samples.copy())
    hdu.header["BLANK"] = blank
    fits.HDUList([fits.PrimaryHDU(), hdu]).writeto(tmp_path / "a.fits")
    with fits.open(passthrough(tmp_path / "a.fits"), ignore_blank=True) as hdus:
        assert hdus[0].data.dtype.name == samples.dtype.name
        np.testing.assert_array_equal(hdus[0].data, samples)
    assert fits.getheader(tmp_path / "a_restored.fits")["BLANK"] == blank
