"""Virtual files as torch and the ordinary tools see them, and that their bytes never vary."""

import hashlib
import os
import random
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sample.generate import FOLDER as SAMPLE
from sample.generate import sample_model
from support.models import Gpt, shard_name
from support.mounts import REPOSITORY, contents, is_mounted
from support.trees import assert_same, load

MODEL = Gpt(hidden=192, head="tied")
VIEWS = ["mp1", "mp3", "mp6-fp32", "mp1-int8", "mp3-row4"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return MODEL.save(tmp_path_factory.mktemp("source"), 4)


@pytest.fixture(scope="module")
def mount(module_ckptfs, source):
    return module_ckptfs.mount(source, mp=3)


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("how", [{}, {"weights_only": True}, {"mmap": True}], ids=str)
def test_torch_load(mount, how):
    MODEL.assert_shards(mount, 3, **how)


def test_torch_load_with_calculated_offsets(mount):
    with torch.utils.serialization.config.patch({"load.calculate_storage_offsets": True}):
        MODEL.assert_shards(mount, 3, mmap=True)


def test_torch_load_onto_meta_tells_true_offsets(mount):
    path = mount / shard_name(1)
    data, shard = path.read_bytes(), load(path, map_location="meta")["module"]
    for name, want in MODEL.shard(3, 1).items():
        offset = shard[name].untyped_storage()._checkpoint_offset
        assert (shard[name].shape, shard[name].dtype, offset % 64) == (want.shape, want.dtype, 0)
        assert data[offset : offset + want.nbytes] == want.numpy().tobytes(), name


@pytest.mark.parametrize("view", VIEWS)
def test_unzip_finds_no_error(ckptfs, source, view):
    assert "No errors detected" in output("unzip", "-t", ckptfs.mount(source) / view / shard_name(0))


def test_crc_off_writes_zeros_for_storages_alone(ckptfs, source, mount):
    without = ckptfs.mount(source, mp=3, crc="off")
    MODEL.assert_shards(without, 3)
    assert (without / shard_name(0)).stat().st_size == (mount / shard_name(0)).stat().st_size
    with zipfile.ZipFile(without / shard_name(0)) as archive:
        assert all((record.CRC == 0) == ("/data/" in record.filename) for record in archive.infolist())


def test_cp_and_sha256sum(mount, tmp_path):
    output("cp", "-r", mount, tmp_path / "copy")
    MODEL.assert_shards(tmp_path / "copy", 3)
    digest = hashlib.sha256((tmp_path / "copy" / shard_name(2)).read_bytes()).hexdigest()
    assert output("sha256sum", mount / shard_name(2)).split()[0] == digest


def test_find_du_and_df(mount):
    sizes = {name: len(data) for name, data in contents(mount).items()}
    found = output("find", mount, "-mindepth", "1", "-printf", r"%P %s\n")
    assert sorted(found.splitlines()) == [f"{name} {size}" for name, size in sizes.items()]
    used = int(output("du", "--summarize", "--block-size=1", mount).split()[0])
    assert sum(sizes.values()) <= used <= sum(sizes.values()) + 64 * 1024
    assert output("df", "--output=fstype,target", mount).split()[-2:] == ["fuse.ckptfs", str(mount)]


@pytest.mark.parametrize("io", ["direct", "cached"])
@pytest.mark.parametrize("view", VIEWS)
def test_reads_at_random_offsets_equal_a_whole_read(ckptfs, source, view, io):
    whole = (ckptfs.mount(source, cache="off") / view / shard_name(0)).read_bytes()
    rng = random.Random(view)
    ranges = [(rng.randrange(len(whole)), rng.randrange(1 << rng.randrange(1, 19))) for _ in range(300)]
    ranges += [(len(whole) - 1, 10), (len(whole), 10), (len(whole) + 5000, 10)]

    with open(ckptfs.mount(source, io=io) / view / shard_name(0), "rb") as file, ThreadPoolExecutor(4) as readers:
        parts = list(readers.map(lambda span: os.pread(file.fileno(), span[1], span[0]), ranges))
    assert [span for span, part in zip(ranges, parts) if part != whole[span[0] : span[0] + span[1]]] == []


@pytest.mark.parametrize("options", [{"mp": 1}, {"mp": 6, "dtype": "bf16"}, {"mp": 3, "quant": "int8"}], ids=str)
def test_two_mounts_a_copy_and_an_export_give_the_same_bytes(ckptfs, source, tmp_path, options):
    first = contents(ckptfs.mount(source, **options))
    assert len(first) == options["mp"]
    assert contents(ckptfs.mount(source, **options)) == first
    assert contents(ckptfs.mount(MODEL.save(tmp_path, 4), cache="off", **options)) == first
    assert contents(ckptfs.export(source, **options)) == first


def test_the_sample_mounts_with_no_option(ckptfs, tmp_path):
    shards = ckptfs.mount(SAMPLE, at=tmp_path / "mp3") / "global_step100"
    want = sample_model(3)
    saved = [load(SAMPLE / "global_step100" / shard_name(rank))["module"] for rank in range(2)]
    got = [load(shards / shard_name(rank)) for rank in range(3)]
    assert [state["args"] for state in got] == [want.extra["args"]] * 3
    for name, axis in [("attention.query_key_value.weight", 0), ("mlp.dense_4h_to_h.weight", 1)]:
        key = f"transformer.layers.1.{name}"
        joined = torch.cat([state["module"][key] for state in got], axis)
        assert_same(joined, torch.cat([shard[key] for shard in saved], axis))


# Copies and checksums of a view outlive a release, so a change to these is a change of format.
DIGESTS = {
    "mp1": "ee813d52cb3e1e316e23c7de5e213b63112ba5a2cbd8483cd8b012484ff9f0f2",
    "mp3": "f3ad7eff355ec424b267bf4f5080dbce726dabedbec7997bc8bba1f527362a70",
    "mp3-bf16": "7da93c278d65ebcd7f1e1bbf3ae080d3aab0e0844cab62cd78cf5ea62a1989e0",
    "mp1-int8": "88dd9a0d0423cc8bdc71f48b8c8e95148d0ce18595b11b7c120f604ca8bb39bd",
    "mp3-row4": "35fb747968bf2727a09c1bdb25a1ed23e1e8cfe9f1b9cecec86b94a500cd4108",
}


@pytest.mark.parametrize("view", DIGESTS)
def test_the_samples_bytes_are_pinned(ckptfs, view):
    data = (ckptfs.mount(SAMPLE, vocab=100) / view / "global_step100" / shard_name(0)).read_bytes()
    assert hashlib.sha256(data).hexdigest() == DIGESTS[view]


def test_the_demo_shows_three_shards_and_unmounts(tmp_path):
    shown = output("env", f"TMPDIR={tmp_path}", REPOSITORY / "scripts/demo")
    assert DIGESTS["mp3"] in shown
    assert shard_name(2) in shown
    assert not is_mounted(next(line.split()[-1] for line in shown.splitlines() if "fusermount3" in line))
    assert list(tmp_path.iterdir()) == []
