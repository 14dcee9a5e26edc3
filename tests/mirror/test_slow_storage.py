"""What a mount asks of storage on which every read is slow."""

import pytest

from support.mirror import Mirror
from support.models import Gpt, shard_name
from support.trees import load

MODEL = Gpt(layers=2, hidden=1152, vocab=1152)  # 67 MB


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return MODEL.save(tmp_path_factory.mktemp("source"), mp=2)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize("crc", ["on", "off"])
@pytest.mark.parametrize("mp", [1, 3])
def test_each_byte_is_fetched_once_and_few_reads_wait_alone(ckptfs, source, tmp_path, mp, crc):
    with Mirror(source, tmp_path, milliseconds=5) as mirror:
        with ckptfs.mount(mirror, mp=mp, heads=MODEL.heads, crc=crc) as mount:
            MODEL.assert_shards(mount, mp)
        counts = mirror.counts()
    assert counts["bytes"] == pytest.approx(size_of(source), rel=0.01)
    assert counts["lone_reads"] < counts["reads"] / 3


def test_mounting_and_listing_fetch_little(ckptfs, source, tmp_path):
    with Mirror(source, tmp_path, milliseconds=1) as mirror:
        with ckptfs.mount(mirror, mp=3, heads=MODEL.heads) as mount:
            assert size_of(mount.path) > size_of(source)
        assert mirror.counts()["bytes"] < size_of(source) / 50


def test_one_rank_fetches_only_the_source_rank_that_it_is_cut_from(ckptfs, source, tmp_path):
    with Mirror(source, tmp_path, milliseconds=1) as mirror:
        with ckptfs.mount(mirror, mp=4, heads=MODEL.heads) as mount:
            load(mount / shard_name(0))
        assert mirror.counts()["bytes"] < size_of(source) / 2
