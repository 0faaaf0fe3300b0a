"""Color matrices, pixel formats and HDR conversion. Codes follow ITU-T H.273, as in FFmpeg."""

import os
import struct
from dataclasses import replace

import av
import numpy as np
from av.video.reformatter import Interpolation
from PIL import ImageCms

from realatm.media.frame import Frame

BT709, UNSPECIFIED, BT601, BT2020 = 1, 2, 6, 9  # matrix coefficients and color primaries
PQ, HLG = 16, 18  # transfer characteristics
DISPLAY_P3 = 12  # color primaries
REFERENCE_WHITE_NITS = 203
"""Luminance of diffuse white in HDR (ITU-R BT.2408)."""
TONE_MAPPING_KNEE = 0.5
"""Fraction of reference white above which HDR highlights are compressed for an SDR display."""
_BT2020_LUMINANCE_WEIGHTS = np.array([0.2627, 0.6780, 0.0593], np.float32)
_GAMUT_TO_BT709_MATRICES = {
    BT2020: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    DISPLAY_P3: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]],
}
ACCURATE_SCALING_FLAGS = (
    Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT | Interpolation.FULL_CHR_H_INP
)
"""swscale flags for exact rounding. Without them, each conversion darkens the image by about one code value."""
CONVERSION_THREAD_COUNT = min(max((os.cpu_count() or 1) // 4, 1), 4)
"""Threads for one frame's pixel format conversion. Most cores are reserved for the other pipeline stages."""


def get_default_matrix(width: int, height: int) -> int:
    """Return the H.273 matrix code that players assume for an untagged video of ``width`` by ``height`` pixels."""
    return BT709 if width >= 1280 or height > 576 else BT601


def get_non_srgb_cicp(primaries: int, transfer: int) -> tuple[int, int] | None:
    """Return the H.273 codes ``(primaries, transfer)`` of HDR or wide-gamut content, or None for other content.

    Unspecified ``primaries`` of HDR content become BT.2020, and an unspecified ``transfer`` of wide-gamut content
    becomes BT.709.
    """
    if transfer in (PQ, HLG):
        return (BT2020 if primaries == UNSPECIFIED else primaries), transfer
    if primaries in _GAMUT_TO_BT709_MATRICES:
        return primaries, (BT709 if transfer == UNSPECIFIED else transfer)
    return None


def get_packed_pixel_format(channel_count: int, is_16_bit: bool) -> str:
    """Return FFmpeg's pixel format name for an interleaved array with a ``channel_count`` of 1, 3 or 4.

    ``is_16_bit`` selects 16 bits per sample instead of 8.
    """
    return {1: ("gray", "gray16le"), 3: ("rgb24", "rgb48le"), 4: ("rgba", "rgba64le")}[channel_count][is_16_bit]


def to_video_frame(samples: np.ndarray) -> av.VideoFrame:
    """Convert uint8 or uint16 ``samples``, gray ``(H, W)`` or RGB(A) ``(H, W, 3 or 4)``, to an FFmpeg frame."""
    pixel_format = get_packed_pixel_format(np.atleast_3d(samples).shape[2], samples.itemsize == 2)
    return av.VideoFrame.from_ndarray(np.ascontiguousarray(samples), pixel_format)


def _apply_eotf(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Convert the RGB ``signal``, ``(H, W, 3)`` in [0, 1], to linear light of that shape, with reference white at 1.

    ``transfer`` is an H.273 code. PQ and HLG follow ITU-R BT.2100, and any other code is decoded as sRGB.
    """
    if transfer == PQ:
        power = signal ** (32 / 2523)
        nits = 10_000 * (np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305)
    elif transfer == HLG:
        upper_segment = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene_light = np.where(signal <= 0.5, signal**2 / 3, upper_segment)
        # The OOTF of the 1000-nit reference display.
        nits = 1000 * scene_light * (scene_light @ _BT2020_LUMINANCE_WEIGHTS)[..., None] ** 0.2
    else:
        return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return nits / REFERENCE_WHITE_NITS


def _compress_highlights(linear_rgb: np.ndarray) -> np.ndarray:
    """Return ``linear_rgb``, ``(H, W, 3)`` with reference white at 1, tone-mapped to [0, 1).

    The curve is the identity up to ``TONE_MAPPING_KNEE``, and then approaches 1. All channels of a pixel get the same
    gain, which preserves its hue.
    """
    knee = TONE_MAPPING_KNEE
    max_channel = np.maximum(linear_rgb.max(axis=2, keepdims=True), knee)
    excess = max_channel - knee
    return linear_rgb * (knee + (1 - knee) * excess / (excess + 1 - knee)) / max_channel


def convert_to_srgb(frame: Frame) -> Frame:
    """Convert an HDR or wide-gamut ``frame`` to sRGB at the same bit depth. Other frames are returned unchanged."""
    if frame.cicp is None:
        return frame
    primaries, transfer = frame.cicp
    linear_rgb = _apply_eotf(frame.rgb, transfer)
    if primaries in _GAMUT_TO_BT709_MATRICES:
        linear_rgb = np.maximum(linear_rgb @ np.array(_GAMUT_TO_BT709_MATRICES[primaries], np.float32).T, 0)
    if transfer in (PQ, HLG):
        linear_rgb = _compress_highlights(linear_rgb)
    signal = np.where(linear_rgb <= 0.0031308, 12.92 * linear_rgb, 1.055 * linear_rgb ** (1 / 2.4) - 0.055)
    srgb_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return replace(frame.with_rgb(signal), cicp=None, icc=srgb_profile if frame.pixels.shape[2] == 3 else None)


def read_mastering_display(video_frame: av.VideoFrame) -> str:
    """Return the HDR mastering display metadata of ``video_frame`` in x264 and x265 notation, or "" if it has none."""
    if (side_data := video_frame.side_data.get("MASTERING_DISPLAY_METADATA")) is None:
        return ""
    # AVMasteringDisplayMetadata: ten rationals and two flags.
    *rational_terms, has_primaries, has_luminance = struct.unpack_from("22i", side_data)
    if not (has_primaries and has_luminance):
        return ""
    values = np.divide(rational_terms[::2], rational_terms[1::2])
    red, green, blue, white = ("({:.0f},{:.0f})".format(*point) for point in values[:8].reshape(4, 2) * 50_000)
    min_luminance, max_luminance = values[8:] * 10_000
    return f"G{green}B{blue}R{red}WP{white}L({max_luminance:.0f},{min_luminance:.0f})"


def read_light_levels(video_frame: av.VideoFrame) -> str:
    """Return the HDR content light levels of ``video_frame`` as ``"MaxCLL,MaxFALL"`` in nits, or "" if it has none."""
    side_data = video_frame.side_data.get("CONTENT_LIGHT_LEVEL")
    return "" if side_data is None else "{},{}".format(*struct.unpack_from("2I", side_data))
