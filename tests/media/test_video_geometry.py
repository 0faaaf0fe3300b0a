"""Pixel aspect ratio, container crop and display rotation of videos."""

import struct
from fractions import Fraction

import cv2
import numpy as np
import pytest
from fixtures import load_photo_crop, measure_psnr, read_all_frames, write_clip
from video_fixtures import make_panning_frames, remux_video

from realatm.media.sources import find_single_source


@pytest.mark.parametrize("arguments", [("b.png", "--still"), ("frames",), ("b.tif",), ("b.gif",)])
@pytest.mark.parametrize(
    ("pixel_aspect", "degrees", "expected_size"),
    [(Fraction(4, 3), 0, (128, 64)), (Fraction(4, 3), 90, (64, 128)), (Fraction(8, 9), 0, (96, 72))],
)
def test_image_outputs_have_square_pixels(tmp_path, passthrough, arguments, pixel_aspect, degrees, expected_size):
    input_path = write_clip(
        tmp_path / "a.mp4", [load_photo_crop()] * 3, rotation=degrees, sample_aspect_ratio=pixel_aspect
    )
    output_path = passthrough(input_path, *arguments)
    expected = cv2.resize(np.rot90(load_photo_crop(), degrees // 90), expected_size, interpolation=cv2.INTER_CUBIC)
    assert measure_psnr(read_all_frames(output_path)[0].pixels, expected) > 30
    assert find_single_source(output_path).info.pixel_aspect_ratio in (None, 1)


@pytest.mark.parametrize(
    "arguments",
    [("b.mkv",), ("b.mkv", "--codec", "ffv1"), ("b.mov", "--codec", "prores"), ("b.avi",), ("b.webm",), ("b.y4m",)],
)
def test_video_outputs_preserve_pixel_aspect_ratio(tmp_path, passthrough, arguments):
    input_path = write_clip(tmp_path / "a.mp4", make_panning_frames(3), sample_aspect_ratio=Fraction(4, 3))
    assert find_single_source(passthrough(input_path, *arguments)).info.pixel_aspect_ratio == Fraction(4, 3)


def write_cropped_mov(path, **tags):
    """Write a 96x64 clip whose ``clap`` atom selects 80x48 pixels from column 11 and row 6."""
    data = bytearray(write_clip(path, [load_photo_crop()] * 3, **tags).read_bytes())
    atom = struct.pack(">I4s8i", 40, b"clap", 80, 1, 48, 1, 3, 1, -2, 1)  # the size, then the offset of the center
    offset = data.rindex(b"moov")
    for parent in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        offset = data.index(parent, offset)
        struct.pack_into(">I", data, offset - 4, struct.unpack_from(">I", data, offset - 4)[0] + len(atom))
    offset = data.index(b"avcC", offset) - 4
    path.write_bytes(data[:offset] + atom + data[offset:])
    return path


@pytest.mark.parametrize("suffix", [".mov", ".mkv"])
@pytest.mark.parametrize("degrees", [0, 90])
def test_container_crop_is_applied_before_rotation_and_aspect(tmp_path, passthrough, suffix, degrees):
    input_path = write_cropped_mov(tmp_path / "a.mov", rotation=degrees, sample_aspect_ratio=Fraction(3, 2))
    input_path = input_path if suffix == ".mov" else remux_video(input_path, tmp_path / "a.mkv")
    expected = np.rot90(load_photo_crop()[6:54, 11:91], degrees // 90)
    assert measure_psnr(read_all_frames(passthrough(input_path, "b.mp4"))[0].pixels, expected) > 33
    assert read_all_frames(passthrough(input_path, "b.png", "--still"))[0].pixels.shape[:2] == (
        (120, 48) if degrees else (48, 120)
    )


def test_oblique_rotation_is_rounded_to_right_angle_and_reported(tmp_path, passthrough, capsys):
    output_path = passthrough(write_clip(tmp_path / "a.mp4", rotation=80))
    assert measure_psnr(read_all_frames(output_path)[0].pixels, np.rot90(load_photo_crop())) > 35
    assert "display rotation" in capsys.readouterr().err
