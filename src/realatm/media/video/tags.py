"""Reads and copies a video's metadata: date, timecode, title, other tags and chapters."""

import re
from fractions import Fraction

from av.container import Container, InputContainer, OutputContainer

from realatm.media.video.geotags import LOCATION_DESCRIPTION, LocationFilter, is_location_key

# These tags describe the source file's structure or muxer, so they would be wrong in the output.
_MUXER_TAG_PATTERN = re.compile(
    r"major_brand|minor_version|compatible_brands|encoder|software|duration|.*um?id|operational_pattern_ul|.*_version"
    r"|.*_version_num|company_name|product_name|application_platform|modification_date"
)
_TAG_DESCRIPTIONS = {"creation_time": "the date", "timecode": "the timecode"}
_ISO_6709_PATTERN = re.compile(r"[-+][\d.]+[-+][\d.]+")
_TIMECODE_PATTERN = re.compile(r"(\d+):(\d+):(\d+)([:;.])(\d+)")


def read_tags(container: Container) -> dict[str, str]:
    """Return the container's tags with lowercase keys, plus any date, timecode or location that only a stream has."""
    tags = {key.lower(): value for key, value in container.metadata.items()}
    for stream in container.streams:
        stream_tags = {key.lower(): value for key, value in stream.metadata.items()}
        promoted_keys = [key for key in stream_tags if key in _TAG_DESCRIPTIONS or is_location_key(key)]
        tags = {key: stream_tags[key] for key in promoted_keys} | tags
    return {key: value for key, value in tags.items() if not _MUXER_TAG_PATTERN.fullmatch(key)}


def uppercase_iso6709_keys(tags: dict[str, str]) -> dict[str, str]:
    """Return ``tags`` with ``.iso6709`` in each key replaced by ``.ISO6709``.

    :func:`read_tags` lowercases all keys, but Apple's software matches its location key case-sensitively.
    """
    return {key.replace(".iso6709", ".ISO6709"): value for key, value in tags.items()}


def needs_keyed_metadata(tags: dict[str, str]) -> bool:
    """Return whether an MP4 or MOV output needs the muxer flag ``use_metadata_tags`` to store ``tags``.

    The flag is needed for a ``com.*`` key, or for a location that the standard MP4 location atom cannot store.
    """
    fits_location_atom = _ISO_6709_PATTERN.match(tags.get("location", ""))
    return any(key.startswith("com.") or (is_location_key(key) and not fits_location_atom) for key in tags)


def describe_tags(keys: set[str]) -> list[str]:
    """Return descriptions of the tags with ``keys``, for a message to the user.

    >>> describe_tags({"title", "timecode"})
    ['the timecode', 'tags (title)']
    """
    descriptions = [description for key, description in _TAG_DESCRIPTIONS.items() if key in keys]
    location_keys = set(filter(is_location_key, keys))
    descriptions += [LOCATION_DESCRIPTION] * bool(location_keys)
    other_keys = sorted(keys - set(_TAG_DESCRIPTIONS) - location_keys)
    return [*descriptions, f"tags ({', '.join(other_keys)})"] if other_keys else descriptions


def advance_timecode(timecode: str, frame_count: int, frame_rate: Fraction) -> str:
    """Return the SMPTE ``timecode`` advanced by ``frame_count`` frames.

    ``frame_rate`` is in frames per second. A semicolon marks a drop-frame timecode. Invalid text is returned unchanged.

    >>> advance_timecode("10:00:59:24", 1, Fraction(25))
    '10:01:00:00'
    >>> advance_timecode("00:00:59;29", 1, Fraction(30000, 1001))
    '00:01:00;02'
    """
    if not (match := _TIMECODE_PATTERN.fullmatch(timecode)):
        return timecode
    hours, minutes, seconds, frames = (int(match[group]) for group in (1, 2, 3, 5))
    separator, nominal_rate = match[4], max(round(frame_rate), 1)
    drop_count = 0 if separator == ":" else nominal_rate // 15  # frame numbers skipped per minute, except every tenth
    minutes += 60 * hours
    frame_index = (60 * minutes + seconds) * nominal_rate + frames - drop_count * (minutes - minutes // 10)
    frame_index += frame_count
    ten_minute_count, remainder = divmod(frame_index, 600 * nominal_rate - 9 * drop_count)
    drop_minute_count = 9 * ten_minute_count + max(remainder - drop_count, 0) // (60 * nominal_rate - drop_count)
    seconds, frames = divmod(frame_index + drop_count * drop_minute_count, nominal_rate)
    return f"{seconds // 3600 % 24:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{separator}{frames:02}"


def copy_chapters(
    source: InputContainer,
    output: OutputContainer,
    origin_seconds: float,
    end_seconds: float,
    location_filter: LocationFilter,
) -> None:
    """Copy the chapters between the source timestamps ``origin_seconds``, which becomes zero, and ``end_seconds``.

    ``location_filter`` removes the recording location from each chapter's tags.
    """
    chapters = []
    for chapter in source.chapters():
        time_base = float(chapter["time_base"] or 1)
        start, end = max(chapter["start"] * time_base, origin_seconds), min(chapter["end"] * time_base, end_seconds)
        if start < end:
            chapter["start"] = round((start - origin_seconds) / time_base)
            chapter["end"] = round((end - origin_seconds) / time_base)
            chapter["metadata"] = location_filter.filter_tags(chapter["metadata"])
            chapters.append(chapter)
    output.set_chapters(chapters)
