"""A view over rclone's mount of an S3 bucket, with the flags that the manual gives."""

import errno
import math
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from docs.samples import make_samples
from support.docs import commands_for
from support.models import Gpt, shard_name
from support.mounts import BINARY, PATIENCE, is_mounted
from support.s3 import ObjectStore

# Mostly one tensor, so that parsing the headers leaves most of it in the store.
MODEL = Gpt(layers=1, vocab=1 << 15)
SHARD = f"global_step100/{shard_name(0)}"
(RECIPE,) = commands_for("usage.md", __file__)
FLAGS = shlex.split(RECIPE.replace("\\\n", "").partition("--daemon")[2].splitlines()[0])
IMPATIENT = ["--low-level-retries=1", "--buffer-size=0"]
UNCACHED = ["--vfs-cache-mode=off"]  # with its cache, rclone retries a lost server for a minute or more


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return MODEL.save_tag(tmp_path_factory.mktemp("buckets") / "checkpoints", 2)


@pytest.fixture
def store(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ObjectStore(source.parent, tmp_path) as store:
        yield store


def test_a_merge_loads_as_the_manual_says(store, tmp_path):
    make_samples(tmp_path, "train.py")
    path = f"{BINARY.parent}:{Path(sys.executable).parent}:{store.environment['PATH']}"
    environment = store.environment | {"PATH": path, "TMPDIR": str(tmp_path)}
    try:
        subprocess.run(["sh", "-ec", RECIPE], env=environment, check=True, timeout=PATIENCE)
    finally:
        if is_mounted(tmp_path / "bucket"):
            subprocess.run(["fusermount3", "-uz", "bucket"], check=True)
    MODEL.assert_shards(tmp_path / "loaded", 1)


@pytest.mark.parametrize(
    ("view", "status", "flags"),
    [({"mp": 1}, 403, []), ({"mp": 1, "dtype": "bf16"}, 403, []), ({"mp": 1}, None, UNCACHED)],
    ids=["denies", "denies-a-cast", "killed"],
)
def test_a_store_that_fails_in_mid_load_gives_an_error_and_no_wrong_byte(store, ckptfs, source, view, status, flags):
    expected = (ckptfs.export(source, cache="off", **view) / SHARD).read_bytes()
    bucket = store.mount("checkpoints", [*FLAGS, *IMPATIENT, *flags])
    mount = ckptfs.mount(bucket.path, **view)
    store.relay.fail_after(len(expected) // 8, status)
    with pytest.raises(OSError) as failure, open(mount / SHARD, "rb", buffering=0) as file:
        while data := file.read(1 << 16):
            assert expected.startswith(data, file.tell() - len(data)), "wrong bytes"
    assert failure.value.errno == errno.EIO and store.relay.sent == store.relay.limit
    assert mount.stats()["bytes_served"] > 0

    bucket.kill()  # or unmounting waits for its retries
    mount.unmount()
    if status:  # the failure has left nothing wrong in rclone's cache
        store.relay.fail_after(math.inf, status)
        mount = ckptfs.mount(store.mount("checkpoints", FLAGS).path, **view)
        assert (mount / SHARD).read_bytes() == expected
