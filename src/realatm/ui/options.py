"""Converts the page's form fields to restoration options, and formats the equivalent shell command."""

import math
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from realatm.errors import InputError
from realatm.fusion.motion.stabilization import StabilizationMode
from realatm.media.sources import Source
from realatm.pipeline import output_paths
from realatm.pipeline.restore import RestorationJob
from realatm.pipeline.selection import Selection
from realatm.restoration.modelfile import SHIPPED_MODEL_NAMES

CLIP_OUTPUT_SUFFIXES = (".mp4", ".mov", ".mkv", ".tif")
IMAGE_OUTPUT_SUFFIXES = (".png", ".tif", ".jpg")


def get_output_suffixes(source: Source, still: bool) -> list[str]:
    """Return the output suffixes to offer for ``source``, starting with the default of ``realatm restore``.

    If that default is a frame directory, which a browser cannot download, ``.mp4`` replaces it for 8-bit input and
    ``.tif`` for other input.
    ``still`` means that a clip is fused into one image.
    """
    default_suffix = output_paths.get_default_suffix(source, still, None) or (
        ".mp4" if source.info.bit_depth == 8 else ".tif"
    )
    return list(
        dict.fromkeys(
            [default_suffix, *(CLIP_OUTPUT_SUFFIXES if source.is_clip and not still else IMAGE_OUTPUT_SUFFIXES)]
        )
    )


def parse_number_field(fields: Mapping[str, str], name: str, default: float, max_value: float = math.inf) -> float:
    """Return field ``name`` as a finite number in ``[0, max_value]``, or ``default`` if it is empty or missing."""
    if not (text := fields.get(name)):
        return default
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not (math.isfinite(value) and 0 <= value <= max_value):
        valid_range = "of at least 0" if max_value == math.inf else f"from 0 to {max_value:g}"
        raise InputError(f"{name} is {text}; enter a number {valid_range}")
    return value


def parse_amount(fields: Mapping[str, str]) -> float:
    """Return the ``strength`` field, the page's name for ``--amount``: from 0 to 2, and 1 by default."""
    return parse_number_field(fields, "strength", 1.0, max_value=2.0)


def _parse_choice_field[T](fields: Mapping[str, str], name: str, choices: list[T], default: T) -> T:
    """Return the element of ``choices`` that equals field ``name``, or ``default`` if the field is empty."""
    text = fields.get(name) or default
    if text not in choices:
        raise InputError(f"unsupported {name} {text!r}; select one of {', '.join(map(str, filter(None, choices)))}")
    return choices[choices.index(text)]  # type: ignore[arg-type]


def _parse_crop_fields(fields: Mapping[str, str]) -> tuple[int, ...] | None:
    """Return ``(x, y, width, height)`` in pixels, or None if all four fields are empty."""
    texts = [fields.get(name) for name in ("x", "y", "width", "height")]
    if not any(texts):
        return None
    crop = tuple(int(text) for text in texts if text and text.isdecimal())
    if len(crop) != 4 or not all(crop[2:]):
        raise InputError(
            f"the crop's left, top, width and height are {[text or '' for text in texts]}, but must be integer pixel "
            "values, with a positive width and height; enter all four or none"
        )
    return crop


def _format_path_argument(path: Path) -> str:
    """Return ``path`` as text, prefixed with ``./`` if a leading dash would be parsed as an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)


@dataclass(frozen=True)
class JobOptions:
    """All options that determine a job's output.

    The command line supplies the defaults, and ``with_fields`` overrides them with the web page's form fields.

    Args:
        suffix: The output file's suffix. It is empty in the defaults.
        keep_location: Whether the output retains the input's location metadata.
    """

    restoration: RestorationJob
    selection: Selection
    suffix: str = ""
    keep_location: bool = False

    @property
    def models(self) -> list[str]:
        """The value of ``--model`` and the shipped models' names. A request cannot select any other model file."""
        return list(dict.fromkeys(filter(None, [self.restoration.model, *SHIPPED_MODEL_NAMES])))

    def with_fields(self, fields: Mapping[str, str], source: Source) -> JobOptions:
        """Return a copy of these options with the validated form ``fields`` for ``source`` applied."""
        still = fields.get("result") == "still"
        restoration = replace(
            self.restoration,
            model=_parse_choice_field(fields, "model", [None, *self.models], None),
            amount=parse_amount(fields),
            stabilization=_parse_choice_field(fields, "stabilise", list(get_args(StabilizationMode)), "smooth"),
            still=still,
        )
        start = parse_number_field(fields, "start", 0.0)
        end = parse_number_field(fields, "end", math.inf)
        selection = replace(self.selection, start=start, end=end, crop=_parse_crop_fields(fields))
        suffixes = get_output_suffixes(source, still)
        suffix = _parse_choice_field(fields, "format", suffixes, suffixes[0])
        return JobOptions(restoration, selection, suffix, self.keep_location)

    def get_output_name(self, source: Source) -> str:
        """Return the output's file name, with non-printable characters replaced for use in an HTTP header."""
        name = output_paths.get_default_output_path(source.path, self.suffix, "restored").name
        return "".join(character if character.isprintable() else "_" for character in name)

    def format_command(self, source: Source, input_path: Path) -> str:
        """Return the equivalent ``realatm restore`` command for a POSIX shell, with ``source`` at ``input_path``."""
        restoration, selection = self.restoration, self.selection
        output_path = Path(self.get_output_name(source))
        argv = ["realatm", "restore", _format_path_argument(input_path), "-o", _format_path_argument(output_path)]
        if restoration.still:
            argv.append("--still")
        if self.keep_location:
            argv.append("--keep-location")
        values_and_defaults = {
            "--start": (selection.start, 0),
            "--end": (selection.end, math.inf),
            "--crop": (selection.crop and ",".join(map(str, selection.crop)), None),
            "--amount": (restoration.amount, 1),
            "--stabilise": (restoration.stabilization, "smooth"),
            "--model": (restoration.model, None),
            "--network": (restoration.network, None),
            "--device": (restoration.device, "auto"),
            "--fps": (selection.frame_rate, None),
            "--bayer": (selection.bayer, None),
            "--plane-axis": (selection.plane_axis, None),
        }
        for option, (value, default) in values_and_defaults.items():
            if value != default:
                argv += [option, str(value)]
        return shlex.join(argv)
