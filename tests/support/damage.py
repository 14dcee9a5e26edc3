"""Flip bits in the records of torch.save archives, found with zipfile and torch's own metadata."""

import io
import pickle
import struct
import zipfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple


class Record(NamedTuple):
    path: Path
    name: str
    middle: int  # the offset of a byte of its data in the file


def records_in(path, start=0, length=None):
    data = path.read_bytes()[start:][:length]
    for info in zipfile.ZipFile(io.BytesIO(data)).infolist():
        first = info.header_offset + 30 + sum(struct.unpack_from("<HH", data, info.header_offset + 26))
        if info.file_size:
            yield Record(path, info.filename, start + first + info.compress_size // 8 * 4)


def records(path):
    """Those of a torch.save file, or of every chunk in a distcp file."""
    if path.suffix != ".distcp":
        return list(records_in(path))
    chunks = pickle.loads(path.with_name(".metadata").read_bytes()).storage_data.values()
    return [r for at in chunks if at.relative_path == path.name for r in records_in(path, at.offset, at.length)]


def storages(folder):
    """The records of tensor data in all files below a folder."""
    paths = sorted(path for path in folder.rglob("*") if path.suffix in (".pt", ".pth", ".bin", ".distcp"))
    return [record for path in paths for record in records(path) if "/data/" in record.name]


def flip(record):
    """Flipping it again restores the file."""
    with record.path.open("r+b") as file:
        file.seek(record.middle)
        (byte,) = file.read(1)
        file.seek(record.middle)
        file.write(bytes([byte ^ 1]))


@contextmanager
def flipped(*damaged):
    for record in damaged:
        flip(record)
    try:
        yield
    finally:
        for record in damaged:
            flip(record)
