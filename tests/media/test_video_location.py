"""The recording location is removed from video outputs unless ``--keep-location`` is passed."""

from fractions import Fraction

import av
import pytest
from fixtures import write_clip
from video_fixtures import make_panning_frames, remux_video

from realatm.media.video.geotags import has_coordinates

COORDINATES = "+12.3456+065.4321/"
APPLE_LOCATION_KEY = "com.apple.quicktime.location.ISO6709"
DJI_SUBTITLE_TEXT = "F/2.8, SS 320, ISO 100, EV 0, GPS (65.4321, 12.3456, 19), D 24.5m, H 6.0m"
LOCATION_TAG_CASES = [
    ("a.mp4", {"location": COORDINATES}, {}),
    ("a.mov", {"location": COORDINATES, "location-eng": COORDINATES}, {}),
    (
        "a.mov",
        {APPLE_LOCATION_KEY: COORDINATES, "com.apple.quicktime.location.accuracy.horizontal": "4.7"},
        {"movflags": "use_metadata_tags"},
    ),
    ("a.mkv", {"RECORDING_LOCATION": "GB, Oxford, 12.3456"}, {}),
    ("a.mkv", {"GPSLatitude": "12.3456"}, {}),
    ("a.mkv", {"comment": "Taken at 12.3456, 65.4321"}, {}),
]


def read_all_tags(path):
    """Return every container, stream and chapter tag of ``path`` as one string."""
    with av.open(path) as container:
        return str([container.metadata, [stream.metadata for stream in container.streams], container.chapters()])


@pytest.mark.parametrize("output_name", ["b.mp4", "b.mov", "b.mkv", "b.webm"])
@pytest.mark.parametrize(("input_name", "tags", "options"), LOCATION_TAG_CASES)
def test_location_tags_are_copied_only_with_keep_location_option(
    tmp_path, passthrough, capsys, input_name, tags, options, output_name
):
    input_path = write_clip(
        tmp_path / input_name, make_panning_frames(2), metadata=tags | {"title": "Range"}, options=options
    )
    default_tags = read_all_tags(passthrough(input_path, output_name))
    assert "12.345" not in default_tags and "location" not in default_tags.lower() and "Range" in default_tags
    assert "the recording location (--keep-location" in capsys.readouterr().err
    opt_in_tags = read_all_tags(passthrough(input_path, output_name, "--keep-location", "--overwrite"))
    assert "12.3456" in opt_in_tags and "left out" not in capsys.readouterr().err
    assert APPLE_LOCATION_KEY not in tags or "ISO6709" in opt_in_tags


def test_location_is_removed_from_stream_tags_chapters_and_attachments(tmp_path, passthrough):
    def add_location(container):
        container.streams.video[0].metadata["LOCATION"] = "+11.1111+011.1111/"
        container.streams.audio[0].metadata["title"] = "22.2222 N, 22.2222 E"
        chapter = {"id": 1, "start": 0, "end": 200, "time_base": Fraction(1, 1000)}
        container.set_chapters([chapter | {"metadata": {"title": "Stop at 33.3333, 33.3333"}}])
        container.add_attachment("flight.gpx", "application/gpx+xml", b'<trkpt lat="44.4444" lon="44.4444"/>')
        container.add_attachment("notes.txt", "text/plain", b"Hazy afternoon")

    input_path = remux_video(
        write_clip(tmp_path / "a.mp4", audio_codec="aac"), tmp_path / "a.mkv", configure_output=add_location
    )
    markers = [b"11.1111", b"22.2222", b"33.3333", b"44.4444"]
    default_bytes = passthrough(input_path, "b.mkv").read_bytes()
    opt_in_bytes = passthrough(input_path, "c.mkv", "--keep-location").read_bytes()
    assert [marker for marker in markers if marker in default_bytes] == [] and b"Hazy afternoon" in default_bytes
    assert [marker for marker in markers if marker in opt_in_bytes] == markers


@pytest.mark.parametrize("output_name", ["b.mp4", "b.mkv"])
def test_only_subtitle_streams_with_coordinates_are_removed(tmp_path, passthrough, capsys, output_name):
    def add_subtitles(container):
        packets = []
        for texts in (["No fix yet", DJI_SUBTITLE_TEXT], ["The tower", "is 4.5 km away"]):
            stream = container.add_mux_stream("subrip")
            for index, text in enumerate(texts):
                packets.append(packet := av.Packet(text.encode()))
                packet.stream, packet.time_base = stream, Fraction(1, 1000)
                packet.pts, packet.dts, packet.duration = 200 * index, 200 * index, 100
        return packets

    input_path = remux_video(write_clip(tmp_path / "a.mp4"), tmp_path / "a.mkv", configure_output=add_subtitles)
    default_bytes = passthrough(input_path, output_name).read_bytes()
    assert b"12.3456" not in default_bytes and b"4.5 km" in default_bytes
    assert "the recording location (--keep-location" in capsys.readouterr().err
    geotagged_path = passthrough(input_path, "geotagged.mp4", "--keep-location")
    assert DJI_SUBTITLE_TEXT.encode() in passthrough(geotagged_path, "c.mkv", "--keep-location").read_bytes()
    assert b"12.3456" not in passthrough(geotagged_path, "d.mkv").read_bytes()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[iso : 100] [latitude: 47.37] [longtitude: 8.54]", True),
        ("$GPRMC,123519,A,4807.038,N,01131.000,E", True),
        ("52 km/h N47.376 E8.541", True),
        ("47°22'36\"N 8°32'28\"E", True),
        (r"{\pos(320.12345,240.54321)}It is 21.5 °C at 12:30:01.250", False),
        ("Go home: 3 km, and the GPS is off", False),
    ],
)
def test_coordinates_are_detected_only_in_text_that_contains_them(text, expected):
    assert has_coordinates(text) == expected
