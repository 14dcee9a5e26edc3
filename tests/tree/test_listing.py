"""A second `ls -l` plans nothing, even after the mount has let go of its sources, and shows what the first did."""

import json
import os
import subprocess
import time

import pytest
import torch

from support.models import Gpt, shard_name
from support.mounts import contents
from support.sources import SOURCES
from tree.test_idle import HASTE, await_release

KERNEL_REMEMBERS = 1.1  # seconds


def long_listing(mount):
    command = ["ls", "-lRi", "--time-style=full-iso"]
    return subprocess.run(command, cwd=mount, check=True, capture_output=True, text=True).stdout


def work_done(mount):
    return [mount.stats()[field] for field in ("plans_made", "files_laid_out")]


def save_tags(root):
    for step in (1, 2):
        Gpt(layers=1).save_tag(root / "run", 2, tag=f"step{step}")
        (root / f"run/step{step}/notes.txt").write_text("passes through")
    for rank in range(2):
        (root / f"run/rng_state_{rank}.pth").write_text(f"of rank {rank}")
    return root / "run"


def save_described(root):
    Gpt(layers=1).save(root / "shards", 2)
    shards = [f"shards/{shard_name(rank)}" for rank in range(2)]
    (root / "ds.json").write_text(json.dumps({"type": "Megatron", "version": 2.0, "checkpoints": shards}))
    return root


def test_a_second_listing_plans_nothing(ckptfs, tmp_path):
    """All in one test, which waits for the kernel once."""
    views = [
        (save_tags, {"mp": 4}),
        (save_tags, {"mp": 1, "save": tmp_path / "saved"}),
        (save_described, {"mp": 1}),
        (SOURCES["megatron_core"].save, {"mp": 2}),
        (SOURCES["modelscope_gpt3"].save, {"mp": 1} | SOURCES["modelscope_gpt3"].given),
        (SOURCES["torch_dist"].save, {"as": "megatron"}),
        (SOURCES["hf_llama"].save, {"as": "megatron", "mp": 2}),
    ]
    (tmp_path / "saved").mkdir()
    firsts = {}
    for number, (save, options) in enumerate(views):
        folder = tmp_path / f"source{number}"
        folder.mkdir()
        mount = ckptfs.mount(save(folder), env=HASTE, **options)
        firsts[mount] = long_listing(mount), work_done(mount), folder
    time.sleep(KERNEL_REMEMBERS)
    for mount, (listed, done, folder) in firsts.items():
        await_release(mount.daemon, folder)
        assert not (mount / "absent").exists()
        assert min(done) > 0 and (long_listing(mount), work_done(mount)) == (listed, done), folder
        assert all(len(data) == (mount / name).stat().st_size for name, data in contents(mount).items())


def test_a_listing_after_a_short_one_lays_the_files_out(ckptfs, tmp_path):
    mount = ckptfs.mount(save_tags(tmp_path), mp=1, env=HASTE)
    assert shard_name(0) in os.listdir(mount / "step1")
    await_release(mount.daemon, tmp_path / "run")
    assert (mount / "step1" / shard_name(0)).stat().st_size == len((mount / "step1" / shard_name(0)).read_bytes())


@pytest.mark.parametrize("others", [0, 100], ids=["small folder", "large folder"])
def test_a_tag_that_has_changed_is_not_shown_as_it_was(ckptfs, tmp_path, others):
    tags = "overwritten", "opened", "extended", "closed"
    for tag in tags:
        Gpt(layers=1).save_tag(tmp_path, 2, tag=tag)
        for number in range(others):
            (tmp_path / tag / f"{number}.txt").touch()
    mount = ckptfs.mount(tmp_path, mp=1, env=HASTE)
    long_listing(mount)
    await_release(mount.daemon, tmp_path)

    for tag in tags[:2]:
        Gpt(layers=2).save(tmp_path / tag, 2)
    (tmp_path / "extended/new.txt").touch()
    (tmp_path / "closed" / shard_name(1)).chmod(0o600)
    Gpt(layers=2).assert_shards(mount / "opened", 1)
    time.sleep(KERNEL_REMEMBERS)
    assert long_listing(mount) == long_listing(ckptfs.mount(tmp_path, mp=1))


def test_a_change_in_another_folder_shows_too(ckptfs, tmp_path):
    described, unknown = tmp_path / "described", tmp_path / "unknown"
    descriptor = (save_described(described) / "ds.json").rename(tmp_path / "ds.json")
    (unknown / "other").mkdir(parents=True)
    (unknown / "other/config.json").write_text('{"model_type": "novel"}')
    torch.save({"weight": torch.ones(4, 4)}, unknown / "other/pytorch_model.bin")
    mounts = {source: ckptfs.mount(source, mp=1, env=HASTE) for source in (described, unknown)}
    firsts = {source: long_listing(mount) for source, mount in mounts.items()}
    for source, mount in mounts.items():
        await_release(mount.daemon, source)

    descriptor.rename(described / "ds.json")
    Gpt(layers=1).save_tag(unknown, 2)
    time.sleep(KERNEL_REMEMBERS)
    for source, folder in (described, "shards"), (unknown, "other"):
        listed = long_listing(mounts[source] / folder)
        assert listed == long_listing(ckptfs.mount(source, mp=1) / folder)
        assert listed.splitlines()[-1] not in firsts[source]


def test_an_open_finds_the_newest_of_many_tags_at_once(ckptfs, tmp_path):
    first, second = (SOURCES[name].save(tmp_path / name) for name in ("hf_llama", "hf_qwen3"))
    root = tmp_path / "run"
    for number in range(100):
        (root / f"empty{number}").mkdir(parents=True)
    first.rename(root / "first")
    second.rename(root / "second")
    (root / "latest").write_text("first")
    mount = ckptfs.mount(root, **{"as": "hf"})
    (mount / "config.json").stat()
    (root / "latest").write_text("second")
    assert json.loads((mount / "config.json").read_text())["model_type"] == "qwen3"
