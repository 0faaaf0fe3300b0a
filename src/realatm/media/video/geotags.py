"""Finds the recording location in a video's tags, subtitle streams and attachments."""

import re
from pathlib import Path

from av.stream import AttachmentStream, Discard

from realatm.media.video.demuxing import open_video, read_packets

LOCATION_DESCRIPTION = "the recording location"
LOCATION_REMOVED_DESCRIPTION = f"{LOCATION_DESCRIPTION} (--keep-location keeps it)"
"""The entry in the list of dropped metadata for a location that was removed for privacy."""
_LOCATION_KEY_PATTERN = re.compile(
    r"(?<!al)location|gps|gnss|iso.?6709|latitude|longitude|altitude|coordinates|(?<![a-z])(xyz|loci|geo|lat|lon|lng)"
    r"(tag)?(?![a-z])",
    re.IGNORECASE,
)
_COORDINATES_PATTERN = re.compile(
    r"""
    \b(GPS|HOME|RTK) \s* [(:=] \s* \(? \s* [-+NSEW]? \d+\.\d+       # DJI: GPS (8.5412, 47.3769, 19)
    | (?i: (\b|GPS)(lat|lon|lng|latitude|longt?itude) ) ["']? \s* [:=>] \s* ["']? [-+]? \d+[.,]\d+
    | \$G[A-Z](RMC|GGA|GLL),                                        # NMEA 0183, from dashcams
    | [-+]\d{2,6}\.\d+ [-+]\d{3,7}\.\d+                             # ISO 6709
    | \d\.\d{4,} \D{1,24} \d{1,3}\.\d{4,}                           # a pair of decimal degrees
    | \d \s* ° \s* \d[\d.]* \s* ['\u2032]                           # degrees and minutes
    | \d\.\d+ \s* °? \s* [NS] [\s,]+ \d+\.\d+ \s* °? \s* [EW] \b
    | \b [NS] [\s:]* \d+\.\d+ [\s,°]+ [EW] [\s:]* \d+\.\d+
    """,
    re.VERBOSE,
)
_ASS_OVERRIDE_PATTERN = re.compile(r"\{\\[^{}]*\}")  # contains screen coordinates
_GPS_LOG_SUFFIXES = (".gpx", ".kml", ".kmz", ".geojson", ".nmea", ".fit", ".tcx")


def is_location_key(key: str) -> bool:
    """Return whether the metadata ``key`` denotes a location, such as ``location-eng`` or ``GPSLatitude``."""
    return bool(_LOCATION_KEY_PATTERN.search(key))


def has_coordinates(text: str) -> bool:
    """Return whether ``text`` contains geographic coordinates.

    >>> has_coordinates("F/2.8, ISO 100, GPS (8.5412, 47.3769, 19)"), has_coordinates("GPS: lost at 12.5 km")
    (True, False)
    """
    return bool(_COORDINATES_PATTERN.search(_ASS_OVERRIDE_PATTERN.sub("", text)))


def _is_gps_log(attachment: AttachmentStream) -> bool:
    """Return whether ``attachment`` has the suffix of a GPS log, or is text that contains coordinates."""
    filename = attachment.metadata.get("filename", "").lower()
    is_text = b"\0" not in attachment.data
    return filename.endswith(_GPS_LOG_SUFFIXES) or (
        is_text and has_coordinates(attachment.data.decode(errors="ignore"))
    )


def _find_location_streams(path: Path) -> set[int]:
    """Return the indices of the subtitle streams and attachments in ``path`` that contain coordinates.

    A subtitle stream is read until its first cue with coordinates, because a GPS fix may be acquired at any time.
    """
    with open_video(path) as container:
        indices = {stream.index for stream in container.streams.attachments if _is_gps_log(stream)}
        pending_indices = {
            stream.index
            for stream in container.streams.subtitles
            if stream.codec_context is not None and stream.codec_context.codec.text_sub
        }
        for stream in container.streams:
            if stream.index not in pending_indices:
                stream.discard = Discard.all
        packets = read_packets(container)
        while pending_indices and (packet := next(packets, None)) is not None:
            if packet.stream_index in pending_indices and has_coordinates(bytes(packet).decode(errors="ignore")):
                pending_indices.remove(packet.stream_index)
                indices.add(packet.stream_index)
    return indices


class LocationFilter:
    """Removes the recording location from one output, unless ``keep_location`` is true.

    ``has_removed_location`` records whether any tag or stream was removed.
    """

    def __init__(self, keep_location: bool) -> None:
        self.keep_location, self.has_removed_location = keep_location, False

    def filter_tags(self, tags: dict[str, str]) -> dict[str, str]:
        """Return ``tags`` without those whose key or value is a location."""
        if self.keep_location:
            return tags
        filtered_tags = {
            key: value for key, value in tags.items() if not (is_location_key(key) or has_coordinates(value))
        }
        self.has_removed_location |= len(filtered_tags) < len(tags)
        return filtered_tags

    def find_excluded_streams(self, path: Path) -> set[int]:
        """Return the indices of the subtitle streams and attachments in ``path`` that contain coordinates.

        The set is empty if ``keep_location`` is true.
        """
        indices = set() if self.keep_location else _find_location_streams(path)
        self.has_removed_location |= bool(indices)
        return indices
