"""Removes the recording location from a frame's EXIF data and FITS header."""

import re
from dataclasses import replace
from functools import lru_cache

from PIL.ExifTags import GPS, IFD, Base

from realatm.media.frame import Frame
from realatm.media.image.metadata.exif import copy_exif
from realatm.media.image.pillow import parse_exif

# Opaque blocks in which cameras and editors store coordinates and city names, even if there is no GPS directory.
_OPAQUE_BLOCK_NAMES = {
    Base.MakerNote: "maker notes",
    Base.DNGPrivateData: "maker notes",
    Base.XMLPacket: "XMP data",
    Base.IPTCNAA: "IPTC data",
    Base.ImageResources: "IPTC data",
}
_LOCATION_KEYWORD_PATTERN = re.compile(
    r"""
    SITE.* | OBSGEO.* | OBSERVAT | LOCATION | LATITUDE? | LONGITUDE? | LAT | LONG?
    | (OBS|GEO|GPS|TEL)[-_ ]?(LAT|LON|ALT|ELE|HEI|SITE).* | (LAT|LONG?|ALT|ELEV?)[-_]?OBS
    # Horizontal coordinates and sidereal time reveal the site when they are combined with the target and the date.
    | (CENT|OBJCT|TEL)?[-_]?(ALT|AZ) | ALTITUDE | AZIMUTH | ELEVATIO | LST | OBJCTHA | HA
    """,
    re.VERBOSE,
)


@lru_cache(maxsize=1)
def _remove_exif_location(data: bytes) -> tuple[bytes, bool, tuple[str, ...]]:
    """Return the EXIF ``data`` without GPS tags, whether it had a location, and the names of other removed blocks.

    The thumbnail and the blocks in ``_OPAQUE_BLOCK_NAMES`` are removed too, because they may contain a location.
    Corrupt ``data`` is removed entirely.
    """
    try:
        exif = parse_exif(data)
        tags = {*exif, *exif.get_ifd(IFD.Exif)}
        # Cameras write GPSVersionID even without a GPS fix.
        has_location = bool(set(exif.get_ifd(IFD.GPSInfo)) - {GPS.GPSVersionID})
        removed_names = [name for tag, name in _OPAQUE_BLOCK_NAMES.items() if tag in tags]
        if exif.get_ifd(IFD.IFD1):  # the thumbnail is a JPEG file with separate metadata
            removed_names.append("the EXIF thumbnail")
        return copy_exif(data, {IFD.GPSInfo, *_OPAQUE_BLOCK_NAMES}), has_location, tuple(removed_names)
    except Exception:  # Pillow reports corrupt EXIF data with many exception types
        return b"", False, ("corrupt EXIF data",)


@lru_cache(maxsize=1)  # the frames of a cube share one header
def _remove_fits_location(header_text: str) -> tuple[str, bool]:
    """Return the FITS header ``header_text`` without its location cards, and whether it had such cards."""
    from astropy.io.fits import Header

    header = Header.fromstring(header_text)
    # The last word of a HIERARCH keyword names the quantity, as in "ESO TEL GEOLAT".
    keywords = {
        keyword for keyword in header if _LOCATION_KEYWORD_PATTERN.fullmatch(keyword.upper().rpartition(" ")[2])
    }
    for keyword in keywords:
        header.remove(keyword, remove_all=True)
    return header.tostring(), bool(keywords)


def remove_frame_location(frame: Frame) -> tuple[Frame, bool]:
    """Return ``frame`` without its recording location, and whether it had one.

    Metadata blocks that may contain a location are removed too, and are listed in ``dropped_metadata``.
    """
    exif, has_exif_location, removed_names = _remove_exif_location(frame.exif) if frame.exif else (b"", False, ())
    header, has_fits_location = _remove_fits_location(frame.fits_header) if frame.fits_header else ("", False)
    frame = replace(frame, exif=exif, fits_header=header, dropped_metadata=(*frame.dropped_metadata, *removed_names))
    return frame, has_exif_location or has_fits_location
