"""A cache folder as ckptfs 0.1.0 left it. The files are written here, independently of today's code."""

import hashlib
import os
import struct
import zipfile
import zlib

import pytest

from support.mirror import Mirror
from support.models import Gpt, shard_name
from support.trees import assert_same, load

MODEL, OTHER = Gpt(layers=1, seed=1), Gpt(layers=1, seed=2)
SHARD = shard_name(0)
FP32, FP16 = 0, 1


def key(*parts):
    encodings = {str: lambda text: text.encode() + b"\0", int: struct.Struct("<Q").pack, bytes: bytes}
    return hashlib.sha256(b"".join(encodings[type(part)](part) for part in parts)).digest()


class OldCache:
    def __init__(self, folder):
        self.folder = folder / f"v1-{os.geteuid()}"
        self.folder.mkdir(0o700, parents=True)

    def add_note(self, name, value):
        note = struct.pack("<I", len(value)) + name + value
        with open(self.folder / f"notes-{name[0] % 64:02d}", "ab") as book:
            book.write(struct.pack("<I", zlib.crc32(b"v1\0" + note)) + note)

    def add_entry(self, name, value):
        if len(value) <= 2048:
            return self.add_note(name, value)
        header = struct.pack("<16sQ", b"ckptfs v1", len(value)) + name
        crc = zlib.crc32(header + struct.pack("<Q", 0) + value)
        return (self.folder / name.hex()).write_bytes(header + value + struct.pack("<I", crc))

    def add_widening(self, path, *, saved, taken_for, result):
        """Notes that the file, which holds the model `saved`, is `taken_for`, and that this widens to `result`."""
        data, stat = path.read_bytes(), path.stat()
        times = (*divmod(stat.st_mtime_ns, 10**9), *divmod(stat.st_ctime_ns, 10**9))
        for name, weight in saved.shard(1, 0).items():
            place = "file", data.index(weight.numpy().tobytes()), weight.nbytes
            place += (stat.st_dev, stat.st_ino, stat.st_size, *times, ")")
            digest = hashlib.sha256(taken_for.shard(1, 0)[name].numpy().tobytes()).digest()
            widened = result.shard(1, 0)[name].float().numpy().tobytes()
            cast = "cast", 0, len(widened), FP16, FP32
            self.add_note(key("sha256", *place), digest)
            self.add_note(key("crc32", *cast, *place, ")"), struct.pack("<I", zlib.crc32(widened)))
            self.add_entry(key("content", *cast, "bytes", digest, ")"), widened)


@pytest.fixture
def source(tmp_path):
    return MODEL.save(tmp_path / "source", 1)


def visit(ckptfs, source):
    """Checks the view, and returns the counters."""
    with ckptfs.mount(source, dtype="fp32") as mount:
        assert_same(dict(load(mount / SHARD)["module"]), {k: v.float() for k, v in MODEL.shard(1, 0).items()})
        with zipfile.ZipFile(mount / SHARD) as archive:
            assert archive.testzip() is None
        return mount.stats()


def test_its_entries_and_crcs_are_used(ckptfs, source):
    OldCache(ckptfs.cache_dir).add_widening(source / SHARD, saved=MODEL, taken_for=MODEL, result=MODEL)
    stats = visit(ckptfs, source)
    assert (stats["bytes_computed"], stats["bytes_hashed"], stats["cache_misses"]) == (0, 0, 0)


def test_a_note_that_may_be_of_another_file_is_not_used(ckptfs, source, tmp_path):
    with Mirror(source, tmp_path, milliseconds=0) as mirror:
        OldCache(ckptfs.cache_dir).add_widening(mirror / SHARD, saved=MODEL, taken_for=OTHER, result=OTHER)
        visit(ckptfs, mirror)


def test_a_result_that_such_a_note_misfiled_is_not_used(ckptfs, source, tmp_path):
    image = OTHER.save(tmp_path / "image", 1)
    OldCache(ckptfs.cache_dir).add_widening(image / SHARD, saved=OTHER, taken_for=MODEL, result=OTHER)
    visit(ckptfs, source)
    assert visit(ckptfs, source)["bytes_computed"] == 0
