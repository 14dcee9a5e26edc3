"""The daemon under load. scripts/stress runs these under ThreadSanitizer."""

import os
import signal
import subprocess
import threading
import time

import pytest
import torch

from reliability.crowd import crowd, expected_files
from support.models import Gpt, save_files, shard_name
from support.mounts import BINARY, PATIENCE, Mount, is_mounted
from support.trees import load


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return Gpt(hidden=192).save(tmp_path_factory.mktemp("source"), 2)


@pytest.fixture(scope="module")
def expected(module_ckptfs, source):
    return expected_files(module_ckptfs, source)


@pytest.mark.parametrize("io", ["direct", "cached"])
def test_64_readers_over_several_views_with_a_tiny_cache(ckptfs, source, expected, io):
    mount = ckptfs.mount(source, cache="all", cache_max="1M", io=io)
    crowd(mount, expected)
    assert mount.errors() == ""


def test_readers_killed_in_the_middle_of_a_read(ckptfs, source, expected):
    mount = ckptfs.mount(source)
    for name in sorted(expected):
        loop = 'exec cat "$0" "$0" "$0" "$0" "$0" "$0" "$0" "$0"'
        readers = [subprocess.Popen(["sh", "-c", loop, mount / name], stdout=subprocess.PIPE) for _ in range(4)]
        for reader in readers:
            assert reader.stdout.read(1) == b"P"
        for reader in readers:
            reader.stdout.read(100_000)
            reader.kill()
            reader.communicate()
            assert reader.returncode == -signal.SIGKILL
    crowd(mount, expected, readers=8)


def test_an_unmount_while_busy_lets_open_files_finish(ckptfs, source, expected):
    mount = ckptfs.mount(source)
    files = {name: open(mount / name, "rb", buffering=0) for name in expected}  # noqa: SIM115
    subprocess.run(["fusermount3", "-u", "-z", mount], check=True)
    assert not is_mounted(mount.path)
    for name, file in files.items():
        with file:
            assert file.readall() == expected[name]
    assert mount.daemon.wait(PATIENCE) == 0


def test_a_signal_under_load_ends_the_daemon_cleanly(ckptfs, source, expected):
    mount = ckptfs.mount(source)
    stopper = threading.Timer(0.3, mount.daemon.terminate)
    stopper.start()
    with pytest.raises(OSError):  # which errno depends on where the signal finds a reader
        crowd(mount, expected, readers=16, files=100_000)
    stopper.join()
    assert mount.daemon.wait(PATIENCE) >= 0


def test_thousands_of_shards_under_a_low_descriptor_limit(ckptfs, tmp_path):
    ranks = 2048
    whole = torch.arange(ranks * 2.0).reshape(ranks, 2)
    source = save_files(tmp_path, ({"module": {"word_embeddings.weight": row[None].clone()}} for row in whole))
    point = ckptfs.scratch / "point"
    point.mkdir()
    command = ["prlimit", "--nofile=128:128", BINARY, source, point, "-f", *ckptfs.options(mp=2)]
    with Mount(command, point, ckptfs.scratch / "log") as mount:
        for rank, half in enumerate(whole.chunk(2)):
            assert torch.equal(load(mount / shard_name(rank))["module"]["word_embeddings.weight"], half)


def test_a_killed_daemon_loses_nothing_that_fsync_acknowledged(ckptfs, tmp_path, source):
    mount = ckptfs.mount(source, mp=1, save=tmp_path)
    (mount / "step1").mkdir()
    acknowledged = []

    def write_until_it_dies():
        with pytest.raises(OSError), open(mount / "step1/log", "wb", buffering=0) as file:
            while True:
                block = os.urandom(50_000)
                file.write(block)
                os.fsync(file.fileno())
                acknowledged.append(block)

    writer = threading.Thread(target=write_until_it_dies)
    writer.start()
    while len(acknowledged) < 5 and writer.is_alive():
        time.sleep(0.001)
    mount.kill()
    writer.join()

    again = ckptfs.mount(source, mp=1, save=tmp_path)
    assert len(acknowledged) >= 5
    assert (again / "step1/log").read_bytes().startswith(b"".join(acknowledged))
    assert sorted(os.listdir(again)) == [shard_name(0), "step1"]
