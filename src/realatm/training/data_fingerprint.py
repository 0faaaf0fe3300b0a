"""A fingerprint of a dataset's contents, which identifies the dataset after it has been moved or copied."""

import hashlib
import math
import unicodedata
from contextlib import suppress
from pathlib import Path

from realatm.media.sources import find_sources

MAX_SAMPLED_FILE_COUNT = 1000
"""The maximum number of files whose contents are read. A larger dataset is sampled at even intervals."""
SAMPLED_BLOCK_BYTES = 1 << 14
"""The size of each of the three blocks that are read from a file: at its start, its middle and its end."""


def compute_data_fingerprint(root: Path) -> str:
    """Return a hexadecimal SHA-256 of the images and videos under ``root``, which is a directory or one file.

    It covers the relative path and the size of every file, and at most 48 MiB of their contents. It does not depend on
    the path ``root`` or on modification times.
    """
    files = (path for source in find_sources(root) for path in source.files or [source.path] if path.is_file())
    # macOS may store accents decomposed.
    entries = sorted((unicodedata.normalize("NFC", path.relative_to(root).as_posix()), path) for path in files)
    sampling_interval = math.ceil(len(entries) / MAX_SAMPLED_FILE_COUNT)
    digest = hashlib.sha256()
    for index, (name, path) in enumerate(entries):
        size = path.stat().st_size
        digest.update(f"{name}\0{size}\0".encode(errors="surrogatepass"))
        if index % sampling_interval == 0:
            with suppress(PermissionError), path.open("rb") as file:  # training skips an unreadable file too
                last_offset = max(size - SAMPLED_BLOCK_BYTES, 0)
                for offset in (0, last_offset // 2, last_offset):
                    file.seek(offset)
                    digest.update(file.read(SAMPLED_BLOCK_BYTES))
    return digest.hexdigest()
