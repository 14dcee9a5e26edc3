"""The source changes under a reader: an open file gives its original bytes or an error, never a mixture."""

import contextlib
import errno
import os
import shutil
import threading
import time

import pytest
import torch

from optimizer import made_up
from support.models import Gpt, shard_name
from support.mounts import PATIENCE, contents
from support.trees import load

OLD, NEW = Gpt(hidden=192, seed=1), Gpt(hidden=192, seed=2)
STEP = 1 << 16


def truncate(path, _):
    os.truncate(path, path.stat().st_size // 2 + 123)


def rewrite_in_place(path, new):
    with path.open("r+b") as file:
        file.write(new.read_bytes())


def rewrite_with_old_times(path, new):
    before = path.stat()
    rewrite_in_place(path, new)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path, new):
    os.replace(shutil.copy(new, path.with_name(".next")), path)


def delete(path, _):
    path.unlink()


def assert_original_or_error(fd, original):
    """Reads on past any error, and returns whether there was none. A short read must be followed by one."""
    offset, whole = 0, True
    while offset < len(original):
        try:
            data = os.pread(fd, STEP, offset)
        except OSError as error:
            assert error.errno in (errno.EIO, errno.ESTALE)
            offset, whole = offset + STEP, False
        else:
            assert data and data == original[offset : offset + len(data)]
            offset += len(data)
    return whole


@pytest.fixture(scope="module")
def new_source(tmp_path_factory):
    return NEW.save(tmp_path_factory.mktemp("new"), 2)


@pytest.mark.parametrize("view", [{"mp": 1}, {"mp": 1, "dtype": "bf16", "io": "cached"}], ids=["plain", "computed"])
@pytest.mark.parametrize(
    ("change", "survives"),
    [(truncate, False), (rewrite_in_place, False), (rewrite_with_old_times, False), (replace, True), (delete, True)],
)
def test_an_open_file_never_gives_a_mixture(ckptfs, tmp_path, new_source, view, change, survives):
    source = OLD.save(tmp_path, 2)
    original = contents(ckptfs.export(source, **view))[shard_name(0)]
    mount = ckptfs.mount(source, **view)
    with open(mount / shard_name(0), "rb", buffering=0) as file:
        assert file.read(4096) == original[:4096]
        change(source / shard_name(1), new_source / shard_name(1))
        assert assert_original_or_error(file.fileno(), original) == survives

        for rank in range(2):
            replace(source / shard_name(rank), new_source / shard_name(rank))
        assert contents(mount) == contents(ckptfs.export(new_source, **view))
        assert_original_or_error(file.fileno(), original)


def test_readers_race_a_writer_that_truncates(ckptfs, tmp_path):
    """Touching a mapping past the new end raises SIGBUS in whichever thread does it; the daemon must live."""
    source = OLD.save(tmp_path, 2)
    shard = source / shard_name(1)
    whole = shard.read_bytes()
    original = contents(ckptfs.export(source, mp=1, dtype="fp32"))[shard_name(0)]
    mount = ckptfs.mount(source, mp=1, dtype="fp32", cache="off")
    for round_ in range(30):
        shard.write_bytes(whole)
        with open(mount / shard_name(0), "rb", buffering=0) as file:
            cutter = threading.Timer(round_ * 0.0002, os.truncate, (shard, 1000))
            cutter.start()
            assert_original_or_error(file.fileno(), original)
            cutter.join()
    assert mount.daemon.poll() is None


def test_storage_that_fails_gives_errors_and_no_zeros(ckptfs, tmp_path):
    """The source is itself a mount, whose daemon dies: from then on its pages cannot be had."""
    lower = ckptfs.mount(OLD.save(tmp_path / "lower", 1), mp=2, io="cached", cache="off")
    original = contents(ckptfs.export(OLD.save(tmp_path / "twin", 2), mp=1))[shard_name(0)]
    mount = ckptfs.mount(lower.path, mp=1, cache="off")
    with open(mount / shard_name(0), "rb", buffering=0) as file:
        assert file.read(100) == original[:100]
        lower.kill()
        assert not assert_original_or_error(file.fileno(), original)
    assert mount.daemon.poll() is None


def test_a_bad_tag_does_not_take_the_others_down(ckptfs, tmp_path):
    model = Gpt()
    for tag in ("step1", "step2", "step3"):
        model.save_tag(tmp_path, 2, tag=tag)
    (tmp_path / "step2" / shard_name(1)).write_bytes(b"PK\3\4 and no more")
    mount = ckptfs.mount(tmp_path, mp=3)
    assert sorted(os.listdir(mount)) == ["latest", "step1", "step2", "step3"]
    with pytest.raises(OSError, match="Input/output"):
        os.listdir(mount / "step2")
    assert f"step2/{shard_name(1)}" in mount.errors()
    model.assert_shards(mount / "step1", 3)
    model.assert_shards(mount / "step3", 3)


def test_a_replaced_file_is_closed_while_its_last_read_winds_up(ckptfs, tmp_path):
    """The open file is then all that holds the old scan, and the reader has its answer before the daemon is done."""
    source = Gpt().save(tmp_path / "source", 2)
    mount = ckptfs.mount(source, mp=1, cache="off", crc="off")
    original = (mount / shard_name(0)).read_bytes()[:STEP]
    for _ in range(100):
        with open(mount / shard_name(0), "rb", buffering=0) as file:
            replace(source / shard_name(0), source / shard_name(0))
            open(mount / shard_name(0), "rb").close()
            assert file.read(STEP) == original


def test_one_of_hundreds_of_files_is_overwritten_in_place(ckptfs, tmp_path):
    """A reader gets an error until the change is seen, and then the new bytes."""
    source = tmp_path / "source"
    files = made_up.Training(Gpt(layers=1)).zero_files(1, 300)
    made_up.save(source, files)
    name = next(name for name in files if name.startswith("zero_pp_rank_0_"))
    mount = ckptfs.mount(source, dp=150, heads=12)

    def masters():
        return load(mount / name)["optimizer_state_dict"]["single_partition_of_fp32_groups"][0]

    old, state = masters(), load(source / name)
    changed = state["optimizer_state_dict"]["single_partition_of_fp32_groups"][0].add_(1)
    torch.save(state, source / name)
    deadline = time.monotonic() + PATIENCE
    while True:
        assert time.monotonic() < deadline
        with contextlib.suppress(OSError, RuntimeError):
            new = masters()
            break
    assert new[0] == changed[0] == old[0] + 1
