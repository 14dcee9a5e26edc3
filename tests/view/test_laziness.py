"""Nothing is read or computed before somebody asks, as .ckptfs/stats.json tells."""

import os
import zipfile

import pytest

from support.models import Gpt, shard_name

MODEL = Gpt(hidden=384, layers=6)
WEIGHTS = 21 << 20  # about how many bytes they are
LITTLE = WEIGHTS // 20


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return MODEL.save(tmp_path_factory.mktemp("source"), 2)


@pytest.mark.parametrize("view", ["mp1", "mp3", "mp4-bf16", "mp1-int8", "mp2-row4"])
def test_listing_stat_and_open_read_only_metadata(ckptfs, source, view):
    mount = ckptfs.mount(source)
    for path in (mount / view).iterdir():
        assert path.stat().st_size > LITTLE
        os.close(os.open(path, os.O_RDONLY))
    stats = mount.stats()
    assert (stats["bytes_served"], stats["bytes_computed"]) == (0, 0)
    assert stats["source_bytes_read"] < LITTLE


@pytest.mark.parametrize("view", ["mp1", "mp3", "mp1-fp32", "mp1-int8", "mp1-row8"])
def test_a_small_read_costs_little(ckptfs, source, view):
    mount = ckptfs.mount(source, cache="off")
    with open(mount / view / shard_name(0), "rb", buffering=0) as file:
        before = mount.stats()["source_bytes_read"]
        assert len(os.pread(file.fileno(), 4096, os.fstat(file.fileno()).st_size // 2)) == 4096
    stats = mount.stats()
    assert stats["bytes_served"] == 4096
    assert 0 < stats["source_bytes_read"] - before < 2 * LITTLE


def test_one_rank_reads_its_share_of_the_source(ckptfs, source):
    mount = ckptfs.mount(source, mp=12, crc="off", cache="off")
    size = len((mount / shard_name(5)).read_bytes())
    stats = mount.stats()
    assert stats["bytes_served"] == size
    assert 0.9 * size < stats["source_bytes_read"] < 2 * size


def test_the_crcs_of_whole_records_come_from_the_source(ckptfs, source):
    mount = ckptfs.mount(source, mp=2, cache="off")
    with zipfile.ZipFile(mount / shard_name(1)) as archive:
        assert all(record.CRC for record in archive.infolist())
    assert mount.stats()["source_bytes_read"] < LITTLE
