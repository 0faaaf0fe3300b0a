"""The default paths and file formats of results."""

import unicodedata
from collections import Counter
from pathlib import Path

from realatm.media.image import formats
from realatm.media.sources import Source
from realatm.media.video.codec_selection import CODECS_BY_SUFFIX, EDITING_CODECS

_SUFFIX_FOR_CODEC = {"h264": ".mp4", "hevc": ".mp4", "prores": ".mov", "ffv1": ".mkv"}


def get_frame_suffix(source: Source) -> str:
    """Return the file suffix for the output frames of ``source``, which is normally ``.png``.

    FITS input, and TIFF input with more than 16 bits per sample, keep their suffix, since PNG would lose their value
    range or header.
    """
    first_file = source.files[0] if source.files else source.path
    image_format = formats.get_image_format(first_file)
    needs_input_format = image_format == formats.FITS or (image_format == formats.TIFF and source.info.bit_depth > 16)
    return first_file.suffix if needs_input_format else ".png"


def _get_video_suffix(source: Source, codec: str | None) -> str:
    """Return the suffix of a container that supports the output codec and bit depth, preferably that of ``source``.

    ``codec`` is the requested codec, or None for the default.
    """
    suffix, info = source.path.suffix, source.info
    if codec:
        return suffix if codec in CODECS_BY_SUFFIX.get(suffix.lower(), ()) else _SUFFIX_FOR_CODEC[codec]
    if compatible_suffixes := EDITING_CODECS.get(info.codec):
        return suffix if suffix.lower() in compatible_suffixes else compatible_suffixes[0]
    return suffix if suffix.lower() in CODECS_BY_SUFFIX and info.bit_depth <= 10 else ".mkv"


def get_default_suffix(source: Source, is_still: bool, codec: str | None) -> str:
    """Return the suffix of the format that best preserves ``source``, or an empty string for a directory of frames.

    ``is_still`` means that a clip is fused into one image. ``codec`` is the requested video codec, or None.
    """
    image_format = formats.get_image_format(source.path)
    if not source.is_clip:
        is_format_sufficient = image_format is not None and (
            image_format.name not in ("HEIF", "AVIF") or source.info.bit_depth == 8
        )
        return source.path.suffix if is_format_sufficient else ".png"
    if is_still:
        return get_frame_suffix(source)
    if codec or (source.is_video and not image_format):
        return _get_video_suffix(source, codec)
    return source.path.suffix if source.is_video else ""


def get_default_output_path(path: Path, suffix: str, name_tag: str) -> Path:
    """Return ``<stem>_<name_tag><suffix>``, beside the input at ``path``."""
    stem = path.resolve().name.replace(".", "_") if path.is_dir() else path.stem
    return path.resolve().with_name(f"{stem}_{name_tag}{suffix}")


def _casefold_path(path: Path) -> str:
    """Return a key that is equal for paths that a case-insensitive file system treats as one."""
    return unicodedata.normalize("NFD", str(path)).casefold()


def assign_result_paths(groups: list[tuple[list[Path], str]]) -> dict[Path, Path]:
    """Return a map from relative input paths to result paths that are distinct on any file system.

    A result's path is its input's path with the suffix replaced. If that path could collide with another input or
    result, the new suffix is appended to the input's full name instead.

    Args:
        groups: An ``(input_paths, result_suffix)`` pair for each image or clip. If one frame of a clip could collide,
            the suffix is appended for all frames of that clip.

    >>> paths = assign_result_paths([([Path(name)], ".png") for name in ("a.jpg", "a.png", "b.jpg")])
    >>> sorted(map(str, paths.values()))
    ['a.jpg.png', 'a.png', 'b.png']
    """
    claim_counts = Counter[str]()
    for paths, suffix in groups:
        for path in paths:
            claim_counts.update(set(map(_casefold_path, (path, path.with_suffix(suffix), Path(f"{path}{suffix}")))))
    used_keys = {_casefold_path(parent) for paths, _ in groups for parent in paths[0].parents}
    claim_counts.update(used_keys)
    result_paths = {}
    # An input that already has its result's suffix is assigned first, so that it keeps its name.
    for paths, suffix in sorted(groups, key=lambda group: group[0][0].suffix.lower() != group[1].lower()):
        is_ambiguous = any(claim_counts[_casefold_path(path.with_suffix(suffix))] > 1 for path in paths)
        for path in paths:
            keeps_suffix = is_ambiguous and path.suffix.lower() != suffix.lower()
            result_path = Path(f"{path}{suffix}") if keeps_suffix else path.with_suffix(suffix)
            if _casefold_path(result_path) in used_keys:  # the inputs differ only in case
                result_path = Path(f"{path}{suffix}")
            while _casefold_path(result_path) in used_keys:
                result_path = Path(f"{result_path}{suffix}")
            used_keys.add(_casefold_path(result_path))
            result_paths[path] = result_path
    return result_paths
