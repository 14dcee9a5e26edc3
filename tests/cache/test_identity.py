"""Which files the cache takes for ones that it has seen before."""

import json
import mmap
import platform
import re
import subprocess
import time

import pytest
import torch

from support.mirror import Mirror
from support.models import Gpt, save_files, shard_name
from support.mounts import PATIENCE, contents
from support.sandbox import needs_root, run_in_sandbox
from support.trees import assert_same, load

MODELS = [Gpt(layers=1, seed=1), Gpt(layers=1, seed=2)]
SHARD = shard_name(0)
VIEW = {"mp": 1, "dtype": "fp32"}

# Each image comes to one place and one cache, and is read by two mounts.
IN_TURN = """
for n in 0 1; do
    {attach}
    stat -c '%i %s %y %z' /mnt/place/* > stat$n
    for visit in first second; do
        ckptfs run /mnt/place -o mp=1,dtype=fp32,cache_dir=cache -- sh -ec "
            cp {{}}/{shard} $visit$n.pt; cp {{}}/.ckptfs/stats.json $visit$n.json; stat -c %y {{}}/{shard} > $visit$n"
    done
    umount {points}
done
"""


def assert_widened(path, model):
    assert_same(dict(load(path)["module"]), {name: weight.float() for name, weight in model.shard(1, 0).items()})


def make_squashfs(folder):
    for n in "01":
        subprocess.run(["mksquashfs", n, f"{n}.img", "-all-time", "0", "-quiet"], cwd=folder, check=True)


def make_edited_clone(folder):
    """An ext4 image that a kernel wrote, and a copy of it in which only the files' blocks differ."""
    script = "mkfs.ext4 -q -b 4096 -I 256 0.img 4M; mount 0.img /mnt/disk; rmdir /mnt/disk/*; cp 0/* /mnt/disk"
    run_in_sandbox(f"{script}; umount /mnt/disk", folder)
    image = (folder / "0.img").read_bytes()
    for rank in range(2):
        old, new = ((folder / n / shard_name(rank)).read_bytes() for n in "01")
        assert old in image and len(old) == len(new)
        image = image.replace(old, new)
    (folder / "1.img").write_bytes(image)


OVERLAY = "mount $n.img /mnt/low; mount -t overlay overlay /mnt/place -o lowerdir=/mnt/low:/mnt/empty"


@needs_root
@pytest.mark.parametrize(
    ("make", "attach", "points", "is_remembered"),
    [
        (make_squashfs, "mount $n.img /mnt/place", "/mnt/place", True),
        (make_squashfs, OVERLAY, "/mnt/place /mnt/low", True),
        (make_edited_clone, "mount -o ro $n.img /mnt/place", "/mnt/place", True),
        (make_squashfs, "squashfuse $n.img /mnt/place", "/mnt/place", False),
    ],
    ids=["squashfs", "overlay", "ext4 clone", "squashfuse"],
)
def test_an_image_is_not_taken_for_the_one_before(tmp_path, make, attach, points, is_remembered):
    for n, model in enumerate(MODELS):
        model.save(tmp_path / str(n), 2)
    make(tmp_path)
    run_in_sandbox(IN_TURN.format(attach=attach, points=points, shard=SHARD), tmp_path)

    assert (tmp_path / "stat0").read_text() == (tmp_path / "stat1").read_text()
    assert (tmp_path / "first0").read_text() != (tmp_path / "first1").read_text()
    for n, model in enumerate(MODELS):
        assert_widened(tmp_path / f"first{n}.pt", model)
        assert (tmp_path / f"first{n}.pt").read_bytes() == (tmp_path / f"second{n}.pt").read_bytes()
        computed = json.loads((tmp_path / f"second{n}.json").read_text())["bytes_computed"]
        assert (computed == 0) == (is_remembered and has_unique_mount_ids())


def has_unique_mount_ids():
    return tuple(map(int, re.findall(r"\d+", platform.release())[:2])) >= (6, 8)


def test_a_view_that_was_mended_is_not_taken_for_the_one_before(ckptfs, tmp_path):
    model = Gpt(layers=1, version=2.0)
    source = save_files(tmp_path / "source", [without_version(state) for state in model.states(2)])
    name = "transformer.layers.0.attention.query_key_value.weight"
    for qkv in "blocks", "interleaved":
        lower = ckptfs.mount(source, at=tmp_path / "place", mp=1, qkv=qkv)
        with lower, ckptfs.mount(lower, dtype="fp32") as upper:
            merged = load(upper / SHARD)["module"][name]
        assert torch.equal(merged, model.shard(1, 0)[name].float()) == (qkv == "interleaved")


def test_files_of_one_fuse_mount_that_have_the_same_stat_data(ckptfs, tmp_path):
    for n, model in enumerate(MODELS):
        model.save(tmp_path / "source" / str(n), 1)
    with Mirror(tmp_path / "source", tmp_path, milliseconds=0, blank=True) as mirror:
        mount = ckptfs.mount(mirror, dtype="fp32")
        deadline = time.monotonic() + PATIENCE
        while mount.stats()["cache_bytes"] < (mount / "0" / SHARD).stat().st_size / 2:  # storing waits for an idle core
            assert_widened(mount / "0" / SHARD, MODELS[0])
            assert time.monotonic() < deadline
        assert_widened(mount / "1" / SHARD, MODELS[1])
        assert (mount / "0" / SHARD).stat().st_mtime_ns != (mount / "1" / SHARD).stat().st_mtime_ns
        mount.unmount()


def without_version(state):
    return {key: value for key, value in state.items() if key != "checkpoint_version"}


def test_damage_that_moves_no_time_is_not_stored_as_the_sound_content(ckptfs, tmp_path):
    model = MODELS[0]
    source = model.save(tmp_path / "source", 1)
    with open(source / SHARD, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        at = mapped.find(model.weights["word_embeddings.weight"].numpy().tobytes())
        mapped[at] ^= 0  # later writes to a dirty page do not reach the file system
        ckptfs.run("warm", source, *ckptfs.options(dtype="bf16"))
        mapped[at] ^= 1
        with ckptfs.mount(source, dtype="fp32", crc="off") as mount:
            contents(mount)
    restored = model.save(tmp_path / "restored", 1)
    for _ in range(2):
        with ckptfs.mount(restored, dtype="fp32") as mount:
            assert_widened(mount / SHARD, model)


def test_warming_a_source_on_fuse_says_that_it_will_not_last(ckptfs, tmp_path):
    source = MODELS[0].save(tmp_path / "source", 2)
    assert "later mount" not in ckptfs.run("warm", source, *ckptfs.options(**VIEW)).stderr
    with Mirror(source, tmp_path, milliseconds=0) as mirror:
        assert "later mount will not find" in ckptfs.run("warm", mirror, *ckptfs.options(**VIEW)).stderr


def test_one_mount_caches_a_source_on_fuse_for_itself(ckptfs, tmp_path):
    source = MODELS[0].save(tmp_path / "source", 2)
    with Mirror(source, tmp_path, milliseconds=0) as mirror, ckptfs.mount(mirror, mp=1, cache="all") as mount:
        first = contents(mount)
        deadline = time.monotonic() + PATIENCE
        while not mount.stats()["cache_hits"]:  # storing waits for an idle core
            assert contents(mount) == first and time.monotonic() < deadline
        MODELS[0].assert_shards(mount, 1)
