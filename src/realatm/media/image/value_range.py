"""Normalizes samples that have no fixed white level, such as floating-point telescope data, to [0, 1] and back."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

UNIT_RANGE_PEAK_THRESHOLD = 1 / 256
"""Samples whose maximum is between this value and 1 are assumed to have a white level of 1."""


@dataclass(frozen=True)
class ValueRange:
    """The black level and the white level of a file's samples, and their ``dtype`` in that file."""

    black: float
    white: float
    dtype: np.dtype

    @classmethod
    def from_samples(cls, samples: np.ndarray) -> ValueRange:
        """Return a range that contains 0 and all ``samples``, a finite array of any shape in the file's units.

        The white level is the maximum rounded up to a power of two. For a maximum between
        ``UNIT_RANGE_PEAK_THRESHOLD`` and 2, the white level is the larger of that maximum and 1.
        """
        min_value, max_value = float(samples.min(initial=0)), float(samples.max(initial=0))
        is_unit_range = max_value <= 0 or UNIT_RANGE_PEAK_THRESHOLD <= max_value < 2
        white = max(max_value, 1.0) if is_unit_range else float(2 ** np.ceil(np.log2(max_value)))
        return cls(min_value, white, samples.dtype.newbyteorder("="))

    @classmethod
    def from_ranges(cls, ranges: Iterable[ValueRange]) -> ValueRange:
        """Return the union of ``ranges``. A clip needs one range, because per-frame normalization causes flicker."""
        black_levels, white_levels, dtypes = zip(
            *((item.black, item.white, item.dtype) for item in ranges), strict=True
        )
        return cls(min(black_levels), max(white_levels), np.result_type(*set(dtypes)))

    @property
    def description(self) -> str:
        """The black and white levels as a phrase for the list of dropped metadata."""
        return f"the range of values (black is {self.black:g} and white is {self.white:g})"

    def normalize_samples(self, samples: np.ndarray) -> np.ndarray:
        """Map ``samples`` of any shape linearly to float32, with the level ``black`` at 0 and ``white`` at 1."""
        return ((samples.astype(np.float64) - self.black) / (self.white - self.black)).astype(np.float32)

    def denormalize_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Map ``pixels`` of any shape from [0, 1] to the file's units and ``dtype``, rounding and clipping integers."""
        samples = pixels.astype(np.float64) * (self.white - self.black) + self.black
        if self.dtype.kind != "f":
            limits = np.iinfo(self.dtype)
            samples = np.rint(samples).clip(limits.min, limits.max)
        return samples.astype(self.dtype)
