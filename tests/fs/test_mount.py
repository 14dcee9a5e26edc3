"""The mount as a file system: names, attributes, and a source that changes."""

import errno
import mmap
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from support.models import Gpt, shard_name
from support.mounts import PATIENCE, contents, listing

MODEL = Gpt(layers=1)
OTHER = Gpt(layers=2, seed=1)
TAG = "global_step100"
SHARD = f"{TAG}/{shard_name(0)}"


@pytest.fixture
def source(tmp_path):
    return MODEL.save_tag(tmp_path / "src", 2)


def test_a_mount_point_named_like_a_view_is_that_view(ckptfs, source, tmp_path):
    MODEL.assert_shards(ckptfs.mount(source, at=tmp_path / "mp4") / TAG, 4)
    MODEL.assert_shards(ckptfs.mount(source, at=tmp_path / "mp6", mp=3) / TAG, 3)
    assert "mp2" in os.listdir(ckptfs.mount(source, at=tmp_path / "mp4-old"))


def test_views_are_folders_made_on_lookup(ckptfs, source):
    mount = ckptfs.mount(source, heads=12)
    MODEL.assert_shards(mount / "mp3" / TAG, 3)
    assert contents(mount / "mp4-bf16") == contents(ckptfs.mount(source, heads=12, mp=4, dtype="bf16"))
    assert os.listdir(mount) == ["mp1", "mp2", "mp3", "mp4", "mp6", "mp12"]

    assert not (mount / "README").exists() and not (mount / "mp3/nothing").exists()
    assert mount.errors() == ""
    for name, cause in (("mp5", "12 attention heads"), ("mp4-bits=4", "quant=int8")):
        with pytest.raises(OSError) as failure:
            os.listdir(mount / name)
        assert failure.value.errno == errno.EINVAL and cause in mount.errors()


def test_views_with_open_files_are_limited(ckptfs, source):
    mount = ckptfs.mount(source)
    trackers = [mount / f"mp{'0' * (view // 8)}1-pp{'0' * (view % 8)}1/latest" for view in range(65)]
    with ExitStack() as files:
        for tracker in trackers[:64]:
            files.enter_context(tracker.open())
        assert trackers[0].read_text() == TAG
        with pytest.raises(OSError) as failure:
            trackers[64].read_text()
        assert failure.value.errno == errno.ENFILE and "64 views" in mount.errors()
    assert trackers[64].read_text() == TAG


def test_control_files_are_reachable_but_unlisted(ckptfs, source):
    mount = ckptfs.mount(source, mp=1, device="cpu")
    assert sorted(os.listdir(mount)) == [TAG, "latest"]
    assert sorted(os.listdir(mount / ".ckptfs")) == ["errors", "stats.json"]
    assert not (mount / TAG / ".ckptfs").exists()
    counters = {"bytes_served", "bytes_computed", "bytes_hashed", "source_bytes_read", "plans_made", "files_laid_out"}
    assert set(mount.stats()) == counters | {"cache_hits", "cache_misses", "cache_bytes", "device"}
    assert mount.stats()["device"] == "cpu" and mount.stats()["bytes_served"] == 0
    assert len((mount / SHARD).read_bytes()) == mount.stats()["bytes_served"]


def test_inode_numbers_and_times_are_steady(ckptfs, source):
    def identities(root):
        return {path.relative_to(root): (path.stat().st_ino, path.stat().st_mtime_ns) for path in root.rglob("*")}

    views = ckptfs.mount(source)
    seen = identities(views / "mp4")
    assert seen == identities(ckptfs.mount(source, mp=4).path)
    inodes = [inode for inode, _ in (*seen.values(), *identities(views / "mp3").values())]
    assert len(set(inodes)) == len(inodes)
    assert all(entry.inode() == entry.stat().st_ino for entry in os.scandir(views / "mp4" / TAG))


def test_asking_for_a_birth_time_is_answered(ckptfs, source):
    shard = ckptfs.mount(source, mp=1) / SHARD
    # Unanswered, it could not be killed, so nothing may wait for it until the mount is gone.
    stat = subprocess.Popen(["stat", "--cached=never", "--format=%W %s", shard], stdout=subprocess.PIPE, text=True)
    assert stat.wait(PATIENCE) == 0
    assert stat.communicate()[0] == f"0 {shard.stat().st_size}\n"


def test_without_save_it_is_read_only(ckptfs, source):
    mount = ckptfs.mount(source, mp=1, rw=True)
    for change in ((mount / "new").touch, (mount / "latest").unlink, lambda: (mount / "latest").write_text("")):
        with pytest.raises(OSError) as failure:
            change()
        assert failure.value.errno == errno.EROFS
    disk = os.statvfs(mount)
    assert disk.f_flag & os.ST_NOSUID and disk.f_flag & os.ST_NODEV
    assert disk.f_blocks == os.statvfs(source).f_blocks and disk.f_bavail == 0


def test_extended_attributes_say_what_a_file_is_made_from(ckptfs, source):
    view = ckptfs.mount(source) / "mp1-dtype=bf16"
    assert os.getxattr(view / SHARD, "user.ckptfs.view") == b"mp1-bf16"
    assert b"mp=0" in os.getxattr(view / SHARD, "user.ckptfs.rank")
    assert os.getxattr(view / SHARD, "user.ckptfs.sources").decode().split("\n") == [SHARD, f"{TAG}/{shard_name(1)}"]
    assert "user.ckptfs.rank" in subprocess.check_output(["getfattr", "-d", SHARD], cwd=view, text=True)
    assert os.listxattr(view / "latest") == ["user.ckptfs.view", "user.ckptfs.sources"]
    with pytest.raises(OSError) as failure:
        os.getxattr(view / "latest", "user.ckptfs.rank")
    assert failure.value.errno == errno.ENODATA


def test_cached_io_allows_shared_mappings_and_reads_once(ckptfs, source):
    expected = (ckptfs.mount(source, mp=1) / SHARD).read_bytes()
    mount = ckptfs.mount(source, mp=1, io="cached")
    with open(mount / SHARD, "rb") as file, mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED, mmap.PROT_READ) as mapped:
        assert mapped[:] == expected
        served = mount.stats()["bytes_served"]
        assert (mount / SHARD).read_bytes() == expected
    assert mount.stats()["bytes_served"] == served


def test_direct_io_allows_shared_mappings_where_libfuse_and_linux_do(ckptfs, source):
    def version(text):
        return tuple(map(int, re.match(r"(\d+)\.(\d+)", text).groups()))

    libfuse = version(ckptfs.run("--version").stdout.split()[-1])
    mount = ckptfs.mount(source, mp=1, io="direct")
    expected = (mount / SHARD).read_bytes()
    with open(mount / SHARD, "rb") as file:
        if libfuse >= (3, 17) and version(os.uname().release) >= (6, 6):
            with mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED, mmap.PROT_READ) as mapped:
                assert mapped[:] == expected
        else:
            with pytest.raises(OSError) as failure:
                mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED, mmap.PROT_READ)
            assert failure.value.errno == errno.ENODEV


def test_a_large_folder_lists_whole(ckptfs, source):
    (source / "logs").mkdir()
    for number in range(1500):
        (source / f"logs/events-{number:040}").touch()
    assert sorted(os.listdir(ckptfs.mount(source, mp=1) / "logs")) == sorted(os.listdir(source / "logs"))


def test_many_readers_over_several_views(ckptfs, source):
    views = ["mp1", "mp3", "mp4-bf16", "mp2-int8-groups=4"]
    alone = ckptfs.mount(source, cache="off")
    expected = [contents(alone / view) for view in views]
    mount = ckptfs.mount(source)
    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(lambda view: contents(mount / view), views * 8)) == expected * 8


@pytest.mark.parametrize("io", ["direct", "cached"])
def test_a_new_open_sees_new_content_at_once(ckptfs, source, tmp_path, io):
    mount = ckptfs.mount(source, mp=1, io=io)
    old = (mount / SHARD).read_bytes()
    inode = (mount / SHARD).stat().st_ino
    with open(mount / SHARD, "rb", buffering=0) as held:
        for shard in OTHER.save(tmp_path / "next", 2).iterdir():
            shard.replace(source / TAG / shard.name)
        OTHER.assert_shards(mount / TAG, 1)
        assert (mount / SHARD).stat().st_ino == inode
        assert os.fstat(held.fileno()).st_size == len(old)
        try:
            assert held.readall() == old
        except OSError as error:
            assert error.errno in (errno.EIO, errno.ESTALE)

    shutil.rmtree(source / TAG)
    with pytest.raises(FileNotFoundError):
        (mount / SHARD).read_bytes()


def test_a_tag_appears_while_mounted_and_works_once_whole(ckptfs, source):
    mount = ckptfs.mount(source)
    assert (mount / "mp3/latest").read_text() == TAG
    assert not (mount / "mp3/global_step200").exists()

    OTHER.save_tag(source, 2, tag="global_step200")
    last = source / "global_step200" / shard_name(1)
    whole = last.read_bytes()
    last.write_bytes(whole[: len(whole) // 2])
    assert (mount / "mp3/latest").read_text() == "global_step200"
    assert "global_step200" in os.listdir(mount / "mp3")
    with pytest.raises(OSError) as failure:
        (mount / "mp3/global_step200" / shard_name(0)).read_bytes()
    assert failure.value.errno != errno.ENOENT and shard_name(1) in mount.errors()
    MODEL.assert_shards(mount / "mp4" / TAG, 4)

    last.write_bytes(whole)
    OTHER.assert_shards(mount / "mp3/global_step200", 3)


def test_its_own_folders_inside_the_source_are_left_out(ckptfs, source):
    mount = ckptfs.mount(source, at=source / "mnt", mp=1, dtype="fp32", cache_dir=source / "cache", save=source / "out")
    (mount / "note").write_bytes((mount / SHARD).read_bytes())
    assert listing(mount) == [SHARD, "latest", "note"]
    assert sorted(os.listdir(mount)) == [TAG, "latest", "note"]
