"""Detection and demosaicing of Bayer mosaics."""

import numpy as np
import pytest
from astropy.io import fits
from fixtures import get_cli_error, load_photo_crop, measure_psnr, read_all_frames, write_clip

from realatm.media.bayer import BAYER_PATTERNS, detect_mosaic


def create_mosaic(pattern):
    """Return the test image sampled through the Bayer ``pattern``, as ``(64, 96, 1)``."""
    channel_indices = np.tile(np.reshape(["RGB".index(color) for color in pattern], (2, 2)), (32, 48))
    return np.take_along_axis(load_photo_crop(), channel_indices[..., None], 2)


@pytest.mark.parametrize("pattern", BAYER_PATTERNS)
def test_mosaic_in_grayscale_video_requires_bayer_option(tmp_path, passthrough, model, pattern):
    frames = [create_mosaic(pattern).repeat(3, 2)] * 3
    input_path = write_clip(tmp_path / "a.avi", frames, "rawvideo", "gray", color_range=2)
    assert "--bayer" in get_cli_error("restore", input_path, "--model", model)
    demosaiced = read_all_frames(passthrough(input_path, "b.avi", "--bayer", pattern))[0]
    assert measure_psnr(demosaiced.pixels, load_photo_crop()) > 27
    assert read_all_frames(passthrough(input_path, "c.avi", "--bayer", "none"))[0].pixels.shape[2] == 1


@pytest.mark.parametrize("pattern", BAYER_PATTERNS)
def test_fits_mosaic_is_demosaiced_with_its_bayerpat_card(tmp_path, passthrough, pattern):
    header = fits.Header({"BAYERPAT": pattern, "ROWORDER": "TOP-DOWN"})
    fits.writeto(tmp_path / "a.fits", create_mosaic(pattern)[..., 0], header)
    assert measure_psnr(read_all_frames(passthrough(tmp_path / "a.fits", "b.fits"))[0].pixels, load_photo_crop()) > 27


def test_noise_stripes_and_ramps_are_not_detected_as_mosaics():
    gray = load_photo_crop()[..., 1]
    rows, columns = np.mgrid[:64, :96]
    noise = np.random.default_rng(0).integers(3, size=gray.shape)
    for pixels in (gray, noise, gray // (1 + rows % 2), gray // (1 + columns % 2), rows + columns):
        assert not detect_mosaic(pixels[..., None])
