"""The write stage: encodes one source's results as a video, an image file or a directory of frames."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from realatm.media.aspect import resample_to_square_pixels
from realatm.media.color import convert_to_srgb
from realatm.media.frame import Frame
from realatm.media.image import formats
from realatm.media.image.metadata.location import remove_frame_location
from realatm.media.info import DEFAULT_FRAME_RATE, VideoInfo
from realatm.media.video.codec_selection import CODECS_BY_SUFFIX
from realatm.media.video.geotags import LOCATION_REMOVED_DESCRIPTION, is_location_key
from realatm.media.video.tags import describe_tags
from realatm.media.video.writer import OutputSettings, write_video
from realatm.pipeline import output_paths
from realatm.pipeline.frame_tags import tag_frame
from realatm.pipeline.selection import FrameSource


def _list_video_only_metadata(info: VideoInfo, is_still: bool) -> list[str]:
    """Return the names of the metadata in ``info`` that image files cannot store.

    With ``is_still``, only location tags are listed.
    """
    if is_still:
        return describe_tags(set(filter(is_location_key, info.tags)))
    names = [*info.auxiliary_streams, *describe_tags(set(info.tags))]
    if info.has_timestamps and info.frame_rate != DEFAULT_FRAME_RATE:
        names.append(f"the frame rate ({float(info.frame_rate):g} a second)")
    if info.mastering_display or info.light_levels:
        names.append("HDR mastering data")
    return names


@dataclass
class FrameWriter:
    """Writes the results of ``frame_source`` to ``path``, and lists the omitted metadata in ``dropped_metadata``.

    Args:
        suffix: Selects the output format. With an empty string, ``path`` is a directory of frames.
        result_paths: Maps an input file to the path whose file name its output frame receives. A frame without an
            entry is named by its index.
        is_still: Whether the result is one image fused from a clip.
        on_frame: Called after each frame with the number of frames written.
    """

    frame_source: FrameSource
    path: Path
    suffix: str
    result_paths: Mapping[Path, Path]
    settings: OutputSettings
    is_still: bool = False
    on_frame: Callable[[int], None] | None = None
    written_frame_count: int = field(default=0, init=False)
    dropped_metadata: list[str] = field(default_factory=list, init=False)
    _has_removed_location: bool = field(default=False, init=False)

    def write_frames(self, frames: Iterable[Frame]) -> None:
        """Write the entire output. Each of ``frames`` must carry the timestamp and metadata of its input frame."""
        source = self.frame_source.source
        frames = self._count_frames(frames)
        if not self.settings.keep_location:
            frames = map(self._remove_location, frames)
        if self.suffix.lower() in CODECS_BY_SUFFIX:
            self.dropped_metadata += write_video(
                self.path, frames, source, *self.frame_source.time_range, self.settings, self.frame_source.notify
            )
        else:
            self.dropped_metadata += self._write_images(frames)
        if source.is_video and not self.is_still:
            self.dropped_metadata += source.info.dropped_metadata
        if self._has_removed_location:
            self.dropped_metadata.append(LOCATION_REMOVED_DESCRIPTION)

    def _count_frames(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        """Yield ``frames``. Once each is consumed, increment ``written_frame_count`` and call ``on_frame``."""
        for frame in frames:
            yield frame
            self.written_frame_count += 1
            if self.on_frame:
                self.on_frame(self.written_frame_count)

    def _remove_location(self, frame: Frame) -> Frame:
        """Return ``frame`` without location metadata, and record whether it had any."""
        frame, had_location = remove_frame_location(frame)
        self._has_removed_location |= had_location
        return frame

    def _convert_still_for_output(self, frame: Frame) -> Frame:
        """Return the still ``frame``, reduced to 8 bits if the output format stores no more.

        A frame with a ``cicp`` tag (HDR or wide-gamut video color) is also converted to sRGB.
        """
        suffix, notify = self.suffix or ".png", self.frame_source.notify
        if frame.cicp:
            notify("its HDR or wide-gamut color was converted to sRGB")
            frame = convert_to_srgb(frame)
        if formats.FORMATS_BY_SUFFIX[suffix.lower()].get_max_bit_depth(frame) > 8:
            return frame
        if self.frame_source.source.info.bit_depth > 8:
            notify(f"the still was reduced to 8 bits, the maximum bit depth of {suffix}")
        return frame.with_bit_depth(8)

    def _write_images(self, frames: Iterator[Frame]) -> list[str]:
        """Write ``frames`` as one image file or as a directory, and return the names of the dropped metadata."""
        source, notify = self.frame_source.source, self.frame_source.notify
        if source.is_video:
            frames = (resample_to_square_pixels(frame, source.info.pixel_aspect_ratio, notify) for frame in frames)
        if self.is_still:
            frames = map(self._convert_still_for_output, frames)
        if self.suffix:
            page_count = 1 if self.is_still else self.frame_source.frame_count
            dropped_names = formats.write_pages(self.path, frames, page_count, self.settings.quality)
        else:
            dropped_names = self._write_frame_directory(frames)
        return dropped_names + (_list_video_only_metadata(source.info, self.is_still) if source.is_video else [])

    def _write_frame_directory(self, frames: Iterator[Frame]) -> list[str]:
        """Write one image file for each of ``frames`` to ``path``, and return the names of the dropped metadata."""
        source = self.frame_source.source
        self.path.mkdir(parents=True, exist_ok=True)
        suffix, dropped_names = output_paths.get_frame_suffix(source), set()
        for index, frame in enumerate(frames):
            result_path = self.result_paths.get(frame.source_path) if frame.source_path else None
            path = self.path / (result_path.name if result_path else f"{index:06}{suffix}")
            dropped_names.update(formats.write_image(path, frame))
            if source.is_clip and not self.is_still and suffix == ".png":
                tag_frame(path, source)
        return sorted(dropped_names)
