"""The decoded frame, conversions between its sample types, and its size limits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from realatm.color import LUMA_WEIGHTS
from realatm.errors import InputError
from realatm.media.image.nodata import MissingSamples
from realatm.media.image.value_range import ValueRange

MAX_PIXEL_COUNT = 150_000_000  # width times height of one frame
MAX_FRAME_DIMENSION_PIXELS = 65_535
_CONVERSION_BLOCK_ROWS = 64
"""The number of rows that :func:`from_float` converts at a time, which limits its temporary memory."""


def validate_size(width: int, height: int, name: object) -> None:
    """Raise InputError if ``width`` by ``height`` pixels exceeds a size limit. ``name`` identifies the image."""
    if width * height > MAX_PIXEL_COUNT or max(width, height) > MAX_FRAME_DIMENSION_PIXELS:
        limit = f"{MAX_PIXEL_COUNT // 10**6} megapixels or {MAX_FRAME_DIMENSION_PIXELS} pixels per axis"
        raise InputError(f"{name} is {width}x{height}, which exceeds the limit of {limit}; crop or downscale it first")


def get_max_value(dtype: np.dtype) -> int:
    """Return the sample value of white: the maximum of an unsigned ``dtype``, and otherwise 1."""
    return np.iinfo(dtype).max if dtype.kind == "u" else 1


def to_float(pixels: np.ndarray) -> np.ndarray:
    """Convert uint8, uint16 or float ``pixels``, ``(H, W, 1 or 3)``, to float32 RGB in [0, 1], ``(H, W, 3)``."""
    rgb = pixels if pixels.shape[2] == 3 else pixels.repeat(3, 2)
    return np.multiply(rgb, np.float32(1 / get_max_value(pixels.dtype)), dtype=np.float32)


def from_float(rgb: np.ndarray, channels: int = 3, dtype: np.typing.DTypeLike = np.uint8) -> np.ndarray:
    """Clip float ``rgb``, ``(H, W, 3)``, to [0, 1], and return it as ``(H, W, channels)`` of ``dtype``.

    ``channels`` is 3 for RGB or 1 for luma. An unsigned ``dtype`` is scaled to its full range.
    """
    if not np.isfinite(rgb.sum()):
        raise InputError(
            f"the result is not finite ({np.count_nonzero(~np.isfinite(rgb))} of {rgb.size} samples are NaN or "
            "infinite), so nothing was written; the model is corrupt, pass another --model"
        )
    pixels = np.empty((*rgb.shape[:2], channels), dtype)
    max_value, rounding_offset = (np.iinfo(pixels.dtype).max, 0.5) if pixels.dtype.kind == "u" else (1, 0)
    # Converting in blocks avoids a full-size floating-point temporary.
    for start_row in range(0, len(rgb), _CONVERSION_BLOCK_ROWS):
        rows = slice(start_row, start_row + _CONVERSION_BLOCK_ROWS)
        block = rgb[rows] if channels == 3 else rgb[rows] @ LUMA_WEIGHTS[:, None]
        pixels[rows] = block.clip(0, 1) * max_value + rounding_offset
    return pixels


def convert_to_uint16(pixels: np.ndarray) -> np.ndarray:
    """Convert ``pixels`` of any shape, which are uint8, uint16 or float in [0, 1], to uint16 in [0, 65535]."""
    if pixels.dtype.kind == "u":
        return pixels * np.uint16(65535 // np.iinfo(pixels.dtype).max)
    return np.rint(pixels.clip(0, 1) * np.float32(65535)).astype(np.uint16)


def scale_to_uint16(pixels: np.ndarray, bit_depth: int) -> np.ndarray:
    """Scale ``pixels`` of any shape from ``[0, 2**bit_depth - 1]`` to uint16 in [0, 65535]."""
    if bit_depth == 16:
        return pixels.astype(np.uint16, copy=False)
    scaled_pixels = pixels * np.float32(65535 / (2**bit_depth - 1))
    return np.rint(scaled_pixels.clip(0, 65535)).astype(np.uint16)


@dataclass(frozen=True)
class Frame:
    """Pixels in display orientation, with the metadata that is copied to the output.

    Args:
        pixels: uint8, uint16, or float32 in [0, 1]; ``(H, W, 1)`` or ``(H, W, 3)``.
        alpha: The opacity, ``(H, W, 1)``, with the dtype and range of ``pixels``.
        icc: The ICC profile.
        exif: The serialized EXIF data. Its orientation tag is absent or 1, because ``pixels`` is already oriented.
        source_path: The image file that the frame was read from.
        pts: The presentation timestamp, in the clip's time base.
        duration: The display duration, in the clip's time base, or 0 if it is unknown.
        dpi: The horizontal and vertical resolution, in pixels per inch.
        cicp: The H.273 codes of the primaries and the transfer function, if the frame is HDR or wide-gamut.
        value_range: The file's sample values that correspond to 0 and 1 in float ``pixels``.
        fits_header: The header of a FITS file, as text.
        dropped_metadata: Descriptions of the input file's data that no output preserves, such as ``"XMP data"``.
        missing: The no-data samples. ``pixels`` contains interpolated values at their positions.
        nodata_tag: The no-data value that the file declares, as text.
        notes: Messages for the user on how the file was interpreted.
    """

    pixels: np.ndarray
    alpha: np.ndarray | None = None
    icc: bytes | None = None
    exif: bytes = b""
    source_path: Path | None = None
    pts: int | None = None
    duration: int = 0
    dpi: tuple[float, float] | None = None
    cicp: tuple[int, int] | None = None
    value_range: ValueRange | None = None
    fits_header: str = ""
    dropped_metadata: tuple[str, ...] = ()
    missing: MissingSamples | None = None
    nodata_tag: str = ""
    notes: tuple[str, ...] = ()

    @classmethod
    def from_samples(cls, samples: np.ndarray) -> Frame:
        """Create a frame from ``samples``, ``(H, W)`` or ``(H, W, 1 to 4)``. The last of 2 or 4 channels is alpha."""
        samples = np.atleast_3d(samples)
        if samples.shape[2] in (2, 4):
            return cls(samples[..., :-1], samples[..., -1:])
        return cls(samples)

    @property
    def samples(self) -> np.ndarray:
        """``pixels`` and ``alpha`` as one array: ``(H, W)`` for gray without alpha, or else ``(H, W, 2 to 4)``."""
        if self.alpha is not None:
            return np.dstack([self.pixels, self.alpha])
        return self.pixels[..., 0] if self.pixels.shape[2] == 1 else self.pixels

    @property
    def is_transparent(self) -> bool:
        """Whether any pixel is less than fully opaque."""
        return self.alpha is not None and bool(self.alpha.min() < get_max_value(self.alpha.dtype))

    @property
    def has_nodata_alpha(self) -> bool:
        """Whether ``alpha`` was derived from the no-data mask, for formats that cannot store no-data values."""
        return self.missing is not None and self.missing.is_alpha

    def with_missing_samples(self, missing: MissingSamples) -> Frame:
        """Return a copy with the no-data samples ``missing``.

        If ``missing.is_alpha``, the copy gets an alpha channel that is transparent where all channels are missing.
        """
        if not missing.is_alpha:
            return replace(self, missing=missing)
        has_data = ~missing.mask.all(axis=2, keepdims=True)
        return replace(self, missing=missing, alpha=has_data * self.pixels.dtype.type(get_max_value(self.pixels.dtype)))

    def transform_arrays(self, transform: Callable[[np.ndarray], np.ndarray]) -> Frame:
        """Return a copy with a geometric ``transform`` applied to the ``(H, W, C)`` pixel, alpha and no-data arrays."""
        alpha = None if self.alpha is None else transform(self.alpha)
        missing = None if self.missing is None else self.missing.transform_arrays(transform)
        return replace(self, pixels=transform(self.pixels), alpha=alpha, missing=missing)

    def with_bit_depth(self, bit_depth: int) -> Frame:
        """Return a copy with unsigned integer samples of ``bit_depth`` 8 or 16."""

        def convert_bit_depth(array: np.ndarray) -> np.ndarray:
            """Return ``array``, ``(H, W, C)``, as unsigned integers scaled to the full range of ``bit_depth``."""
            if array.dtype == np.dtype(f"uint{bit_depth}"):
                return array
            uint16_array = convert_to_uint16(array)
            return uint16_array if bit_depth == 16 else np.rint(uint16_array / np.float32(257)).astype(np.uint8)

        alpha = None if self.alpha is None else convert_bit_depth(self.alpha)
        return replace(self, pixels=convert_bit_depth(self.pixels), alpha=alpha, value_range=None)

    @property
    def rgb(self) -> np.ndarray:
        """``pixels`` as float32 RGB in [0, 1], ``(H, W, 3)``."""
        return to_float(self.pixels)

    def with_rgb(self, rgb: np.ndarray) -> Frame:
        """Return a copy whose pixels are ``rgb``, ``(H, W, 3)`` in [0, 1], in this frame's dtype and channel count."""
        return replace(self, pixels=from_float(rgb, self.pixels.shape[2], self.pixels.dtype))

    def crop_to_rectangle(self, x: int, y: int, width: int, height: int) -> Frame:
        """Return the region of ``width`` by ``height`` pixels whose top-left corner is at ``(x, y)``."""
        frame_height, frame_width = self.pixels.shape[:2]
        if x + width > frame_width or y + height > frame_height:
            raise InputError(
                f"crop rectangle {x},{y},{width},{height} exceeds the {frame_width}x{frame_height} frame; "
                "reduce its offset or size"
            )
        return self.transform_arrays(lambda array: array[y : y + height, x : x + width])

    def concatenate_frame_horizontally(self, other: Frame) -> Frame:
        """Return a frame of twice the width, with this frame's pixels on the left and those of ``other`` on the right.

        ``other`` must have the same shape. This frame's alpha and no-data mask are used for both halves.
        """
        tiled_frame = self.transform_arrays(lambda array: np.hstack([array, array]))
        return replace(tiled_frame, pixels=np.hstack([self.pixels, other.pixels]))
