"""Tags each PNG frame with its clip's ID, so that ``--overwrite`` deletes only the frames of replaced clips."""

import io
import os
from collections import defaultdict
from contextlib import suppress
from hashlib import blake2s
from pathlib import Path

from PIL import Image, PngImagePlugin

from realatm.atomic_write import list_visible_files
from realatm.media.sources import Source

_TAG_CHUNK_TYPE = b"raTM"  # ancillary, private and unsafe to copy, so an image editor drops it
_IHDR_END_OFFSET = 33  # bytes; the length of the PNG signature and the IHDR chunk, after which the tag is inserted
_NAME_DIGEST_BYTES = 8  # the length of each of the two hashes in a tag: of the file name, and the clip ID


def _hash_file_names(*paths: Path) -> bytes:
    """Return a digest of ``_NAME_DIGEST_BYTES`` bytes of the file names of ``paths``, ignoring their directories."""
    return blake2s(b"/".join(os.fsencode(path.name) for path in paths), digest_size=_NAME_DIGEST_BYTES).digest()


def tag_frame(path: Path, source: Source) -> None:
    """Insert a chunk into the PNG at ``path`` that identifies it as a frame of the clip ``source``.

    The chunk contains a hash of the PNG's file name, so that renaming the file invalidates the tag, and the clip ID,
    which is a hash of the names of ``source.path`` and of the clip's first file.
    """
    chunk = io.BytesIO()
    PngImagePlugin.putchunk(
        chunk, _TAG_CHUNK_TYPE, _hash_file_names(path), _hash_file_names(source.path, *source.files[:1])
    )
    data = path.read_bytes()
    path.write_bytes(data[:_IHDR_END_OFFSET] + chunk.getvalue() + data[_IHDR_END_OFFSET:])


def _read_clip_id(path: Path) -> bytes | None:
    """Return the clip ID in the tag of the PNG at ``path``, or None if it has no valid tag."""
    with suppress(OSError, Image.DecompressionBombError), Image.open(path, formats=["PNG"]) as image:
        assert isinstance(image, PngImagePlugin.PngImageFile)
        for chunk_type, content, *_ in image.private_chunks:
            if chunk_type == _TAG_CHUNK_TYPE and content[:_NAME_DIGEST_BYTES] == _hash_file_names(path):
                return content[_NAME_DIGEST_BYTES:]
    return None


def find_superseded_frames(new_directory: Path, output_directory: Path) -> set[Path]:
    """Return the tagged frames in ``output_directory`` that belong to a clip that ``new_directory`` supersedes.

    A clip is superseded if a new frame in the same subdirectory has its clip ID, or replaces one of its frames.
    """
    old_clip_ids = {path: clip_id for path in list_visible_files(output_directory) if (clip_id := _read_clip_id(path))}
    superseded_ids = defaultdict[Path, set[bytes | None]](set)
    for new_path in list_visible_files(new_directory) if old_clip_ids else ():
        if clip_id := _read_clip_id(new_path):
            old_path = output_directory / new_path.relative_to(new_directory)
            superseded_ids[old_path.parent] |= {clip_id, _read_clip_id(old_path)}
    return {path for path, clip_id in old_clip_ids.items() if clip_id in superseded_ids[path.parent]}
