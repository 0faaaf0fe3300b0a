"""FITS headers, row order and cube axes."""

import numpy as np
import pytest
from astropy.io import fits
from fixtures import get_cli_error, load_photo_crop, read_all_frames, run_cli

from realatm.media.image.formats import read_image

GRAY_IMAGE = load_photo_crop()[..., 1]
RGB_PLANES = np.moveaxis(load_photo_crop() * np.uint16(257), 2, 0)  # (C, H, W)


@pytest.mark.parametrize("options", [[], ["--stack"], ["--compare"]])
def test_restore_preserves_header_value_range_and_nan(tmp_path, model, options):
    expected = GRAY_IMAGE * np.float32(40) - 100
    expected[5, 7] = np.nan
    fits.writeto(tmp_path / "a.fits", expected, fits.Header({"OBJECT": "Jupiter", "CRPIX1": 4.0}))
    run_cli("restore", tmp_path / "a.fits", "--model", model, "--amount", 0, *options)
    actual, header = fits.getdata(tmp_path / "a_restored.fits", header=True)
    np.testing.assert_allclose(actual[:, -96:], expected, atol=1 if options else 0.01)
    assert header["OBJECT"] == "Jupiter"
    assert ("CRPIX1" in header) == ("--compare" not in options)


def test_rows_are_read_bottom_up_unless_roworder_is_top_down(tmp_path):
    fits.writeto(tmp_path / "bottom_up.fits", GRAY_IMAGE[::-1])
    top_down_hdu = fits.CompImageHDU(GRAY_IMAGE, fits.Header({"ROWORDER": "TOP-DOWN"}))
    fits.HDUList([fits.PrimaryHDU(), top_down_hdu]).writeto(tmp_path / "top_down.fits")
    for file_name in ("bottom_up.fits", "top_down.fits"):
        np.testing.assert_array_equal(read_image(tmp_path / file_name).pixels[..., 0], GRAY_IMAGE)


def test_missing_astropy_error_names_the_fits_extra(tmp_path, model, monkeypatch):
    fits.writeto(tmp_path / "a.fits", GRAY_IMAGE)
    monkeypatch.setattr("realatm.errors.find_spec", lambda _: None)
    assert "[fits] extra" in get_cli_error("restore", tmp_path / "a.fits", "--model", model)


@pytest.mark.parametrize(
    ("cards", "options", "expected_frame_count"),
    [
        ({}, [], 1),
        ({}, ["--plane-axis", "time"], 3),
        ({"CTYPE3": "TIME"}, [], 3),
        ({"CUNIT3": "s"}, [], 3),
        ({"CTYPE3": "RGB"}, [], 1),
        ({"COLORSPC": "RGB"}, [], 1),
        ({"CTYPE3": "UTC"}, ["--plane-axis", "color"], 1),
        ({"CTYPE3": "RGB"}, ["--plane-axis", "time"], 3),
    ],
)
def test_planes_are_read_as_rgb_or_frames_according_to_header_or_option(
    tmp_path, passthrough, capsys, cards, options, expected_frame_count
):
    fits.writeto(tmp_path / "a.fits", RGB_PLANES, fits.Header(cards))
    output_path = passthrough(tmp_path / "a.fits", "b.fits", *options)
    assert ("--plane-axis time" in capsys.readouterr().err) == (not cards and not options)
    np.testing.assert_array_equal(fits.getdata(output_path), RGB_PLANES)
    frames = read_all_frames(output_path)
    assert len(frames) == expected_frame_count
    assert not frames[0].notes


def test_demosaiced_cube_is_written_as_rgb_frames(tmp_path, passthrough):
    fits.writeto(tmp_path / "a.fits", RGB_PLANES, fits.Header({"CTYPE3": "TIME", "BAYERPAT": "RGGB"}))
    assert [frame.pixels.shape[2] for frame in read_all_frames(passthrough(tmp_path / "a.fits"))] == [3, 3, 3]


def test_spectral_cube_is_rejected(tmp_path, model):
    fits.writeto(tmp_path / "a.fits", np.stack([RGB_PLANES[0]] * 4), fits.Header({"CTYPE3": "WAVE"}))
    assert "WAVE=4" in get_cli_error("restore", tmp_path / "a.fits", "--model", model)


@pytest.mark.parametrize("hdu_type", [fits.ImageHDU, fits.CompImageHDU])
def test_extension_inherits_primary_header_cards(tmp_path, passthrough, hdu_type):
    primary = fits.PrimaryHDU(header=fits.Header({"OBJECT": "Jupiter", "EXPTIME": 9.0, "HISTORY": "calibrated"}))
    fits.HDUList([primary, hdu_type(RGB_PLANES[0], fits.Header({"EXPTIME": 0.5}))]).writeto(tmp_path / "a.fits")
    samples, header = fits.getdata(passthrough(tmp_path / "a.fits"), header=True)
    assert (header["OBJECT"], header["EXPTIME"], list(header["HISTORY"])) == ("Jupiter", 0.5, ["calibrated"])
    np.testing.assert_array_equal(samples, RGB_PLANES[0])
