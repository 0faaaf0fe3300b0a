"""Preservation, removal and reporting of image metadata: EXIF data, HDR tags and the recording location."""

import io

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from astropy.io import fits
from fixtures import load_photo_crop
from PIL import Image, ImageCms, PngImagePlugin
from PIL.ExifTags import GPS, IFD, Base
from PIL.TiffImagePlugin import IFDRational

from realatm.media.frame import Frame
from realatm.media.image.formats import read_image, write_image, write_pages

GRAY_IMAGE = load_photo_crop()[..., 1]
UINT16_IMAGE = load_photo_crop() * np.uint16(257)
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def test_metadata_is_preserved_or_reported_as_dropped(tmp_path, passthrough, capsys):
    exif = Image.Exif()
    exif[Base.Make] = "Maker"
    write_image(tmp_path / "a.png", Frame(UINT16_IMAGE, exif=exif.tobytes(), dpi=(300, 150)))
    for output_name in ("b.png", "b.tif"):
        frame = read_image(passthrough(tmp_path / "a.png", output_name))
        assert b"Maker" in frame.exif
        assert frame.dpi == pytest.approx((300, 150), abs=0.1)
    assert "left out" not in capsys.readouterr().err
    passthrough(tmp_path / "a.png", "b.fits")
    assert "left out of the output: EXIF" in capsys.readouterr().err


def write_cicp_png(path, pixels, cicp_codes):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes(cicp_codes))
    Image.fromarray(pixels).save(path, pnginfo=chunks, icc_profile=SRGB_PROFILE)
    return path


def test_png_preserves_both_cicp_chunk_and_icc_profile(tmp_path, passthrough, capsys):
    input_path = write_cicp_png(tmp_path / "a.png", load_photo_crop(), [9, 16, 0, 1])
    output_path = passthrough(input_path)
    assert b"cICP" + bytes([9, 16, 0, 1]) in output_path.read_bytes() and read_image(output_path).icc == SRGB_PROFILE
    passthrough(input_path, "b.jpg")
    assert "converted to sRGB" in capsys.readouterr().err


def test_narrow_range_png_is_expanded_to_full_range(tmp_path):
    input_path = write_cicp_png(tmp_path / "a.png", np.array([[16, 235]], "u1"), [9, 16, 0, 0])
    assert read_image(input_path).pixels.ravel().tolist() == [0, 255]


def encode_gain_map_image(variant):
    """Return an image file that signals an HDR gain map in the vendor and format that ``variant`` names."""
    buffer, image, secondary = io.BytesIO(), Image.fromarray(load_photo_crop()), Image.new("L", (32, 32))
    if variant == "iso.jpg":
        return imagecodecs.ultrahdr_encode(np.dstack([load_photo_crop() / 64, np.ones_like(GRAY_IMAGE)]).astype("f2"))
    if variant == "adobe.jpg":
        xmp = b'<d xmlns:hdrgm="http://ns.adobe.com/hdr-gain-map/1.0/" hdrgm:Version="1.0"/>'
        image.save(buffer, "MPO", save_all=True, append_images=[secondary], xmp=xmp)
    elif variant == "apple.jpg":
        secondary.encoderinfo = {"xmp": b'<d xmlns:HDRGainMap="http://ns.apple.com/HDRGainMap/1.0/"/>'}
        image.save(buffer, "MPO", save_all=True, append_images=[secondary])
    else:  # pillow-heif writes no gain maps, so the file only declares one
        pillow_heif.from_pillow(image).save(buffer)
        return buffer.getvalue().replace(b"miaf", b"tmap", 1)
    return buffer.getvalue()


@pytest.mark.parametrize("variant", ["adobe.jpg", "apple.jpg", "iso.jpg", "iso.heic"])
def test_dropped_gain_map_is_reported(tmp_path, passthrough, capsys, variant):
    (tmp_path / variant).write_bytes(encode_gain_map_image(variant))
    assert read_image(passthrough(tmp_path / variant)).pixels.shape == load_photo_crop().shape
    assert "the HDR gain map" in capsys.readouterr().err


def create_exif_with_location():
    exif = Image.Exif()
    exif[Base.Artist] = "José".encode()
    exif[IFD.GPSInfo] = {GPS.GPSLatitude: tuple(map(IFDRational, (12, 34, 56))), GPS.GPSAreaInformation: b"Springfield"}
    exif[IFD.Exif] = {Base.MakerNote: b"City=Springfield", Base.LensModel: "600mm"}
    return exif.tobytes()


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".avif", ".heic", ".tif"])
def test_exif_location_is_removed_without_keep_location_option(tmp_path, passthrough, capsys, suffix):
    write_pages(input_path := tmp_path / f"a{suffix}", [Frame(load_photo_crop(), exif=create_exif_with_location())], 1)
    data = passthrough(input_path).read_bytes()
    assert b"Springfield" not in data and b"600mm" in data and "José".encode() in data
    assert "location" in capsys.readouterr().err
    assert passthrough(input_path, f"b{suffix}", "--keep-location").read_bytes().count(b"Springfield") == 2


def test_written_tiff_exif_directories_are_readable_by_tifffile(tmp_path):
    write_pages(tmp_path / "a.tif", [Frame(UINT16_IMAGE, exif=create_exif_with_location())], 1)
    with tifffile.TiffFile(tmp_path / "a.tif") as tiff:
        assert tiff.pages.first.tags["GPSTag"].value["GPSLatitude"] == (12, 1, 34, 1, 56, 1)
        assert tiff.pages.first.tags["ExifTag"].value["LensModel"] == "600mm"
        np.testing.assert_array_equal(tiff.asarray(), UINT16_IMAGE)


def test_fits_location_cards_are_removed_without_keep_location_option(tmp_path, passthrough, capsys):
    site_cards = {"SITELAT": 12.3456, "OBSGEO-B": 12.3456, "LAT-OBS": 12.3456, "HIERARCH ESO TEL GEOLAT": 12.3456}
    fits.writeto(tmp_path / "a.fits", GRAY_IMAGE, fits.Header({**site_cards, "OBJECT": "Jupiter", "LATPOLE": 90.0}))
    data = passthrough(tmp_path / "a.fits").read_bytes()
    assert b"12.3456" not in data and b"Jupiter" in data and b"LATPOLE" in data
    assert "location" in capsys.readouterr().err
    assert passthrough(tmp_path / "a.fits", "b.fits", "--keep-location").read_bytes().count(b"12.3456") == len(
        site_cards
    )
