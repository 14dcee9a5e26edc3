"""A mount that is left alone lets go of its sources, so that deleted shards leave the disk."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from support.models import Gpt, shard_name
from support.mounts import BINARY, PATIENCE, contents

HASTE = {"LD_PRELOAD": str(BINARY.with_name("haste.so"))}


def holds(daemon, folder):
    """Whether the daemon has a file of the folder open or mapped."""
    held = Path(f"/proc/{daemon.pid}/maps").read_text()
    for descriptor in Path(f"/proc/{daemon.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            held += os.readlink(descriptor)
    return f"{folder}/" in held


def await_release(daemon, folder):
    deadline = time.monotonic() + PATIENCE
    while holds(daemon, folder):
        assert time.monotonic() < deadline, f"{folder} is still held"
        time.sleep(0.01)


def test_deleted_shards_are_let_go_unless_a_reader_has_them(ckptfs, tmp_path):
    for tag in ("read", "open", "newest"):
        Gpt(layers=1).save_tag(tmp_path, 2, tag=tag)
    mount = ckptfs.mount(tmp_path, mp=1, dtype="bf16", env=HASTE)
    expected = contents(mount)[f"open/{shard_name(0)}"]
    with open(mount / "open" / shard_name(0), "rb") as still_open:
        with open(mount / "read" / shard_name(0), "rb"):
            shutil.rmtree(tmp_path / "read")
            shutil.rmtree(tmp_path / "open")
            assert holds(mount.daemon, tmp_path / "read")
        await_release(mount.daemon, tmp_path / "read")
        assert holds(mount.daemon, tmp_path / "open") and still_open.read() == expected
    await_release(mount.daemon, tmp_path)
    assert (mount / "newest" / shard_name(0)).read_bytes() == expected
