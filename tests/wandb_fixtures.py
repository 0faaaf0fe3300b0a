"""Reads an offline W&B run back from its transaction log, as ``wandb sync`` would."""

import json
import struct
from dataclasses import dataclass, field
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

BLOCK_SIZE, HEADER_SIZE = 32768, 7  # bytes; the file uses LevelDB's log format, after a header of its own
FINAL_CHUNK_TYPES = (1, 4)  # a full record, or the last chunk of a record


def read_records(path):
    content, offset, payload = path.read_bytes(), HEADER_SIZE, b""
    while offset + HEADER_SIZE <= len(content):
        if BLOCK_SIZE - offset % BLOCK_SIZE < HEADER_SIZE:
            offset += BLOCK_SIZE - offset % BLOCK_SIZE
            continue
        _, length, chunk_type = struct.unpack_from("<IHB", content, offset)
        payload += content[offset + HEADER_SIZE : offset + HEADER_SIZE + length]
        offset += HEADER_SIZE + length
        if chunk_type in FINAL_CHUNK_TYPES:
            yield Record.FromString(payload)
            payload = b""


def parse_items(items):
    """Return the nested dictionary of a history record's or a config record's ``items``."""
    values = {}
    for item in items:
        *parent_keys, key = item.nested_key or [item.key]
        parent = values
        for parent_key in parent_keys:
            parent = parent.setdefault(parent_key, {})
        parent[key] = json.loads(item.value_json)
    return values


@dataclass
class OfflineRun:
    """The project, the config, and the last logged value of each key of a run."""

    files_directory: Path
    project: str = ""
    config: dict = field(default_factory=dict)
    last_values: dict = field(default_factory=dict)

    def read_table(self, key):
        """Return the rows of the table ``key`` by their first cell, each as a dictionary by column heading."""
        table = json.loads((self.files_directory / self.last_values[key]["path"]).read_text())
        return {row[0]: dict(zip(table["columns"], row, strict=True)) for row in table["data"]}


def read_offline_run(directory):
    """Return the only offline run in ``directory/wandb``."""
    (path,) = directory.glob("wandb/offline-run-*/*.wandb")
    run = OfflineRun(path.with_name("files"))
    for record in read_records(path):
        run.project = record.run.project or run.project
        run.config |= parse_items([*record.run.config.update, *record.config.update])
        run.last_values |= parse_items(record.history.item)
    return run
