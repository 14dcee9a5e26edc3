"""Each promise about the cache in docs/performance.md, through real mounts and their counters."""

import os
import resource
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from fs.machine import needs_root, private_machine
from support.models import Gpt, shard_name
from support.mounts import contents
from support.trees import assert_same, load

VIEW = {"mp": 1, "heads": 12, "dtype": "bf16"}
SHARD = shard_name(0)


@pytest.fixture
def model():
    return Gpt(hidden=192)


@pytest.fixture
def source(model, tmp_path):
    return model.save(tmp_path / "source", mp=2)


def weight_bytes(model):
    return sum(weight.nbytes for weight in model.weights.values())


def assert_cast(path, model):
    expected = {name: weight.to(torch.bfloat16) for name, weight in model.shard(1, 0).items()}
    assert_same(dict(load(path)["module"]), expected)


def visit(ckptfs, source, **options):
    """Mounts, reads every file and unmounts. Returns the files, and the counters from before the unmount."""
    with ckptfs.mount(source, **VIEW | options) as mount:
        return contents(mount), mount.stats()


def cache_files(ckptfs):
    return sorted(path for path in ckptfs.cache_dir.rglob("*") if path.is_file() and path.name != "ledger")


def entries(ckptfs):
    return {path for path in cache_files(ckptfs) if len(path.name) == 64}


def assert_all_from_cache(stats):
    assert (stats["bytes_computed"], stats["bytes_hashed"], stats["cache_misses"]) == (0, 0, 0)
    assert stats["cache_hits"] > 0


@pytest.mark.parametrize("view", [{}, {"dtype": None, "quant": "int8"}, {"dtype": None, "quant": "row4", "mp": 3}])
def test_a_remount_computes_and_hashes_nothing(ckptfs, source, view):
    uncached, _ = visit(ckptfs, source, cache="off", **view)
    assert not ckptfs.cache_dir.exists()
    first, cold = visit(ckptfs, source, **view)
    again, warm = visit(ckptfs, source, **view)
    assert first == again == uncached
    assert cold["bytes_computed"] > 0 and cold["cache_misses"] > 0
    assert_all_from_cache(warm)
    assert warm["cache_bytes"] == sum(path.stat().st_size for path in cache_files(ckptfs))


def test_torch_load_alone_fills_the_cache(ckptfs, model, source):
    for _ in range(2):
        with ckptfs.mount(source, **VIEW) as mount:
            assert_cast(mount / SHARD, model)
            stats = mount.stats()
    assert_all_from_cache(stats)


def test_a_glance_hashes_and_stores_nothing(ckptfs, source):
    with ckptfs.mount(source, **VIEW, crc="off") as mount:
        with open(mount / SHARD, "rb", buffering=0) as file:
            os.pread(file.fileno(), 1000, 200_000)
        assert 0 < mount.stats()["bytes_computed"] <= 1004
    assert not cache_files(ckptfs)


def test_a_copy_and_a_renamed_checkpoint_share_entries(ckptfs, source, tmp_path):
    expected, _ = visit(ckptfs, source)
    stored = entries(ckptfs)
    assert stored
    for other in shutil.copytree(source, tmp_path / "copy"), source.rename(tmp_path / "renamed"):
        assert visit(ckptfs, other)[0] == expected
        assert entries(ckptfs) == stored
        assert_all_from_cache(visit(ckptfs, other)[1])


def test_a_later_tag_stores_only_what_changed(ckptfs, model, tmp_path):
    root = model.save_tag(tmp_path / "run", 2, tag="global_step1")
    visit(ckptfs, root)
    stored = entries(ckptfs)
    model.weights["transformer.layers.1.attention.dense.weight"] += 1
    model.save_tag(root, 2, tag="global_step2")
    with ckptfs.mount(root, **VIEW) as mount:
        assert_cast(mount / "global_step2" / SHARD, model)
    assert len(entries(ckptfs) - stored) == 1


def test_a_source_rewritten_with_its_old_times_is_not_served_from_the_cache(ckptfs, source, tmp_path):
    visit(ckptfs, source)
    newer = Gpt(hidden=192, seed=1)
    for path in newer.save(tmp_path / "newer", mp=2).iterdir():
        before = (source / path.name).stat()
        assert path.stat().st_size == before.st_size
        (source / path.name).write_bytes(path.read_bytes())
        os.utime(source / path.name, ns=(before.st_atime_ns, before.st_mtime_ns))
    with ckptfs.mount(source, **VIEW) as mount:
        assert_cast(mount / SHARD, newer)


def test_only_cache_all_keeps_plain_copies(ckptfs, model, source):
    expected, _ = visit(ckptfs, source, dtype=None)
    _, stats = visit(ckptfs, source, dtype=None)
    assert not entries(ckptfs)
    assert stats["cache_hits"] > 0 and stats["cache_misses"] == 0  # the CRCs
    assert stats["source_bytes_read"] >= weight_bytes(model)

    visit(ckptfs, source, dtype=None, cache="all")
    files, stats = visit(ckptfs, source, dtype=None, cache="all")
    assert files == expected
    assert_all_from_cache(stats)
    assert stats["source_bytes_read"] < weight_bytes(model) / 10  # metadata


def test_many_readers_compute_once(ckptfs, model, source):
    with ckptfs.mount(source, **VIEW, crc="off") as mount, ThreadPoolExecutor(16) as pool:
        assert len(set(pool.map(Path.read_bytes, [mount / SHARD] * 16))) == 1
        assert weight_bytes(model) <= mount.stats()["bytes_computed"] < 1.5 * weight_bytes(model)


def test_the_least_recently_used_entries_go_at_the_limit(ckptfs, model, source, tmp_path):
    limit = {"cache_max": f"{int(2.5 * weight_bytes(model)) >> 10}K"}
    second, third = (Gpt(hidden=192, seed=seed).save(tmp_path / str(seed), mp=2) for seed in (1, 2))
    for each in source, second, source, third:
        visit(ckptfs, each, **limit)
    for kept in source, third:
        _, stats = visit(ckptfs, kept, **limit)
        assert_all_from_cache(stats)
        assert stats["cache_bytes"] <= 2.5 * weight_bytes(model)
    assert visit(ckptfs, second, **limit)[1]["bytes_computed"] > 0


def test_the_cache_is_private_and_has_few_files(ckptfs, model, source):
    visit(ckptfs, source)
    assert all(path.stat().st_mode & 0o077 == 0 for path in ckptfs.cache_dir.rglob("*"))
    assert len(entries(ckptfs)) == sum(weight.nbytes > 2048 for weight in model.weights.values())


def flip_a_late_bit(data):
    return data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]


@pytest.mark.parametrize(
    "damage",
    [flip_a_late_bit, lambda data: data[: len(data) // 2], lambda data: bytes(len(data))],
    ids=["bit", "cut", "zeros"],
)
@pytest.mark.parametrize("victims", [entries, cache_files])
def test_damage_costs_only_time(ckptfs, source, damage, victims):
    expected, _ = visit(ckptfs, source)
    for path in victims(ckptfs):
        path.write_bytes(damage(path.read_bytes()))
    files, stats = visit(ckptfs, source)
    assert files == expected
    assert stats["bytes_computed"] > 0
    assert visit(ckptfs, source)[0] == expected
    assert_all_from_cache(visit(ckptfs, source)[1])


def test_entries_under_the_wrong_names_are_not_believed(ckptfs, source):
    expected, _ = visit(ckptfs, source)
    by_size = {path.stat().st_size: path.read_bytes() for path in entries(ckptfs)}
    assert len(by_size) < len(entries(ckptfs))
    for path in entries(ckptfs):
        path.write_bytes(by_size[path.stat().st_size])
    assert visit(ckptfs, source)[0] == expected


def test_the_folder_may_be_removed_under_a_mount(ckptfs, source):
    expected, _ = visit(ckptfs, source)
    with ckptfs.mount(source, **VIEW) as mount:
        shutil.rmtree(ckptfs.cache_dir)
        assert contents(mount) == expected
    assert_all_from_cache(visit(ckptfs, source)[1])


def test_a_folder_that_cannot_be_made_draws_one_warning(ckptfs, model, source):
    ckptfs.cache_dir.write_text("a file in the way")
    with ckptfs.mount(source, **VIEW) as mount:
        assert_cast(mount / SHARD, model)
    assert mount.log().count("not caching") == 1


@needs_root
@pytest.mark.parametrize(
    ("mishap", "cause"),
    [
        ("! cat /dev/urandom > disk/ballast", "No space left"),
        ("head -c 300k /dev/urandom > disk/gap; ! cat /dev/urandom > disk/ballast; rm disk/gap", "No space left"),
        ("mount -o remount,ro disk", "Read-only"),
    ],
    ids=["full", "nearly full", "read-only"],
)
def test_a_disk_that_takes_no_more_draws_one_warning_and_still_serves(ckptfs, source, mishap, cause):
    stored, new = "mp1-bf16", "mp3-fp32"
    uncached = ckptfs.mount(source, heads=12, cache="off")
    with private_machine() as machine:
        machine.run("mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", machine.folder("disk"))
        ckptfs.cache_dir = machine.inside(machine.home / "disk/cache")
        with ckptfs.mount(source, heads=12, cache_max="1G") as mount:
            contents(mount / stored)
        machine.shell((), mishap)

        for _ in range(2):  # the failed writes of the first round cost no entry
            with ckptfs.mount(source, heads=12, cache_max="1G") as mount:
                assert contents(mount / stored) == contents(uncached / stored)
                assert_all_from_cache(mount.stats())
                assert contents(mount / new) == contents(uncached / new)
            assert mount.log().count("not caching") == 1 and cause in mount.log()
            assert not list(ckptfs.cache_dir.rglob("draft-*"))


def test_writes_that_fail_leave_no_partial_entry(ckptfs, model, source):
    with ckptfs.mount(source, **VIEW) as mount:
        resource.prlimit(mount.daemon.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
        assert_cast(mount / SHARD, model)
    assert entries(ckptfs)
    assert not list(ckptfs.cache_dir.rglob("draft-*"))
    with ckptfs.mount(source, **VIEW) as mount:
        assert_cast(mount / SHARD, model)
        assert mount.stats()["cache_hits"] > 0 and mount.stats()["cache_misses"] > 0


def test_a_killed_daemon_leaves_a_usable_cache(ckptfs, source):
    expected, _ = visit(ckptfs, source, cache="off")
    for delay in 0, 0.002, 0.005, 0.01:
        mount = ckptfs.mount(source, **VIEW)
        assert contents(mount) == expected
        time.sleep(delay)
        mount.kill()
    assert visit(ckptfs, source)[0] == expected
    assert_all_from_cache(visit(ckptfs, source)[1])


@pytest.mark.parametrize("limit", [None, "700K"])
def test_daemons_share_a_folder(ckptfs, source, limit):
    expected, _ = visit(ckptfs, source, cache="off")
    mounts = [ckptfs.mount(source, **VIEW, cache_max=limit) for _ in range(3)]
    with ThreadPoolExecutor(6) as pool:
        assert all(files == expected for files in pool.map(contents, mounts * 6))
    for mount in mounts:
        mount.unmount()
    files, stats = visit(ckptfs, source, cache_max=limit)
    assert files == expected
    if limit:
        assert 0 < stats["cache_bytes"] <= 700 << 10
    else:
        assert_all_from_cache(stats)
