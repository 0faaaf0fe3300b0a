"""Color matrices that swscale does not implement. Codes are the MatrixCoefficients of ITU-T H.273."""

from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange

from realatm.errors import InputError
from realatm.media import color

YCGCO_MATRIX = 8
_CHROMATICITY_DERIVED_MATRIX = 12
_SWSCALE_MATRICES = (1, 4, 5, 6, 7, 9)
"""The H.273 codes of the color matrices that swscale implements."""
_UNSUPPORTED_MATRIX_NAMES = {
    10: "BT.2020 constant luminance",
    11: "SMPTE ST 2085",
    _CHROMATICITY_DERIVED_MATRIX: "chromaticity-derived non-constant luminance",
    13: "chromaticity-derived constant luminance",
    14: "ICtCp",
    15: "IPT-C2",
    16: "YCgCo-Re",
    17: "YCgCo-Ro",
}


def get_swscale_matrix(video_frame: av.VideoFrame, path: Path) -> int:
    """Return the H.273 matrix code of a YUV ``video_frame``, or the default for its size if swscale lacks that code.

    YCgCo also gets the default, and its pixels must be converted with :func:`convert_ycgco`.

    Raises:
        InputError: If the matrix is unsupported. The message names ``path``.
    """
    matrix = video_frame.colorspace
    if matrix == _CHROMATICITY_DERIVED_MATRIX and video_frame.color_primaries in (color.BT709, color.BT2020):
        return video_frame.color_primaries  # the matrices with these codes are derived from these primaries
    if matrix_name := _UNSUPPORTED_MATRIX_NAMES.get(matrix):
        raise InputError(
            f"{path} uses the {matrix_name} color matrix, which is unsupported; export it with the BT.709 or BT.2020 "
            "non-constant luminance matrix"
        )
    return matrix if matrix in _SWSCALE_MATRICES else color.get_default_matrix(video_frame.width, video_frame.height)


def convert_ycgco(video_frame: av.VideoFrame) -> np.ndarray:
    """Convert a YCgCo ``video_frame`` to float32 RGB, ``(H, W, 3)``, with black at 0 and white at 1.

    FFmpeg's ``colorspace`` filter is not used, because it rejects odd frame sizes and scales limited-range chroma by
    224, whereas H.273 specifies 219.
    """
    # Between two limited ranges, swscale only shifts the samples to 16 bits.
    ranges = {"src_color_range": ColorRange.MPEG, "dst_color_range": ColorRange.MPEG}
    planes = video_frame.reformat(
        format="yuv444p16le", interpolation=color.ACCURATE_SCALING_FLAGS, **ranges
    ).to_ndarray()  # type: ignore[arg-type]
    luma, cg, co = np.moveaxis(planes.astype(np.float32), -1, 0)
    cg, co = cg - 2**15, co - 2**15
    rgb = np.dstack([luma - cg + co, luma + cg, luma - cg - co])
    if video_frame.color_range == ColorRange.JPEG:
        return rgb / (2**16 - 2 ** (16 - video_frame.format.components[0].bits))
    return (rgb - 16 * 256) / (219 * 256)
