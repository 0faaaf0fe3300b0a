"""Parsers for option values, for use as ``type=`` in argparse."""

from argparse import ArgumentTypeError
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction

_NTSC_FRAME_RATES = {
    f"{nominal_rate * 1000 / 1001:.{decimals}f}": Fraction(nominal_rate * 1000, 1001)
    for nominal_rate in (24, 30, 60, 120)
    for decimals in (2, 3)
}
"""Maps each conventional rounded NTSC frame rate, such as ``29.97``, to its exact value."""


@contextmanager
def _report_invalid_value(message: str) -> Iterator[None]:
    """Replace a conversion error with ``message``. Otherwise argparse would print the parser function's name."""
    try:
        yield
    except (ValueError, ArithmeticError) as error:
        raise ArgumentTypeError(message) from error


def parse_timestamp(text: str) -> float:
    """Return the seconds in a timestamp such as ``90``, ``1:30`` or ``0:01:30``."""
    with _report_invalid_value(f"{text} is not a timestamp; pass seconds, or minutes:seconds"):
        seconds = sum(float(part) * 60**exponent for exponent, part in enumerate(reversed(text.split(":"))))
        if not seconds >= 0:
            raise ValueError
    return seconds


def parse_positive_integer(text: str) -> int:
    with _report_invalid_value(f"{text} is not an integer of at least 1"):
        if (value := int(text)) < 1:
            raise ValueError
    return value


def parse_port(text: str) -> int:
    """Return a TCP port from 0 to 65535, where 0 selects any free port."""
    with _report_invalid_value(f"{text} is not a port number; pass one from 1024 to 65535, or 0 for any free port"):
        if not 0 <= (port := int(text)) <= 65535:
            raise ValueError
    return port


def parse_frame_rate(text: str) -> Fraction:
    """Return the frames per second in ``50``, ``30000/1001`` or ``29.97``, which is read as 30000/1001."""
    with _report_invalid_value(f"{text} is not a frame rate; pass frames per second, such as 50 or 29.97"):
        frame_rate = _NTSC_FRAME_RATES.get(text) or Fraction(text).limit_denominator(1001)
        if not 0 < frame_rate <= 10**6:
            raise ValueError
    return frame_rate


def parse_codec(text: str) -> str:
    """Return FFmpeg's name for a codec: ``h264`` for ``H.264``, and ``hevc`` for ``H.265``."""
    return text.lower().replace(".", "").replace("h265", "hevc")


def parse_rectangle(text: str) -> tuple[int, ...]:
    """Return ``(x, y, width, height)`` in pixels from four comma-separated integers."""
    with _report_invalid_value(f"{text} is not X,Y,WIDTH,HEIGHT in pixels"):
        values = tuple(int(part) for part in text.split(","))
        if len(values) != 4 or min(values[:2]) < 0 or min(values[2:]) < 1:
            raise ValueError
    return values


def parse_fraction(text: str) -> float:
    """Return a fraction in (0, 1] from ``30%``, ``30`` or ``0.3``."""
    with _report_invalid_value(f"{text} is not a percentage above 0 and up to 100; pass one such as 30%"):
        value = float(text.removesuffix("%"))
        if text.endswith("%") or value > 1:
            value /= 100
        if not 0 < value <= 1:
            raise ValueError
    return value
