"""Videos with YCgCo, derived, reserved or unsupported color matrices."""

import av
import numpy as np
import pytest
from fixtures import get_cli_error, load_photo_crop, measure_psnr, read_all_frames


def write_yuv_clip(path, planes, **color_tags):
    """Write three lossless frames of the ``(3, H, W)`` 8-bit or 10-bit ``planes``, with no color conversion."""
    pixel_format = "yuv444p" if planes.itemsize == 1 else "yuv444p10le"
    frame = av.VideoFrame(planes.shape[2], planes.shape[1], pixel_format)
    for plane, samples in zip(frame.planes, planes, strict=True):
        np.frombuffer(plane, planes.dtype).reshape(len(samples), -1)[:, : frame.width] = samples
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, {"qp": "0"})
        settings = {"width": frame.width, "height": frame.height, "pix_fmt": pixel_format}
        for name, value in (settings | color_tags).items():
            setattr(stream.codec_context, name, value)
        for frame.pts in range(3):
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("bit_depth", [8, 10])
@pytest.mark.parametrize("is_full_range", [False, True])
def test_ycgco_video_is_decoded_to_its_original_rgb(tmp_path, passthrough, bit_depth, is_full_range):
    expected, scale = load_photo_crop(63, 95), 2 ** (bit_depth - 8)
    signal = np.moveaxis(expected, 2, 0) / 255
    red, green, blue = signal * (2**bit_depth - 1) if is_full_range else (219 * signal + 16) * scale
    planes = [green / 2 + (red + blue) / 4, green / 2 - (red + blue) / 4 + 128 * scale, (red - blue) / 2 + 128 * scale]
    planes = np.rint(planes).astype("u1" if bit_depth == 8 else "u2")
    input_path = write_yuv_clip(tmp_path / "a.mp4", planes, colorspace=8, color_range=1 + is_full_range)
    assert measure_psnr(read_all_frames(input_path)[0].pixels, expected) > 48
    assert measure_psnr(read_all_frames(passthrough(input_path))[0].pixels, expected) > 37


@pytest.mark.parametrize(
    ("matrix", "name"),
    [(10, "BT.2020 constant luminance"), (11, "ST 2085"), (12, "derived"), (13, "derived"), (14, "ICtCp")],
)
def test_error_names_unsupported_color_matrix(tmp_path, model, matrix, name):
    input_path = write_yuv_clip(tmp_path / "a.mkv", np.moveaxis(load_photo_crop(), 2, 0), colorspace=matrix)
    assert name in get_cli_error("restore", input_path, "--model", model)


@pytest.mark.parametrize(("matrix", "primaries", "equivalent"), [(12, 9, 9), (12, 1, 1), (3, 2, 6)])
def test_derived_and_reserved_matrices_decode_like_their_equivalents(tmp_path, matrix, primaries, equivalent):
    actual, expected = (
        write_yuv_clip(
            tmp_path / f"{code}.mp4", np.moveaxis(load_photo_crop(), 2, 0), colorspace=code, color_primaries=primaries
        )
        for code in (matrix, equivalent)
    )
    np.testing.assert_array_equal(read_all_frames(actual)[0].pixels, read_all_frames(expected)[0].pixels)
