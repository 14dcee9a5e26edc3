"""A view's times change whenever its bytes may, and otherwise stay as they are."""

import json
import os
import subprocess

import pytest

from convert.tiny import saved, tiny
from support.models import Gpt, shard_name
from support.mounts import contents

SHARD = shard_name(0)


@pytest.fixture
def source(tmp_path):
    return Gpt(layers=1).save(tmp_path / "source", 2)


def look(path):
    stat = path.stat()
    return {"bytes": path.read_bytes(), "size": stat.st_size, "mtime": stat.st_mtime_ns, "ctime": stat.st_ctime_ns}


def look_once(ckptfs, source, name=SHARD, **options):
    with ckptfs.mount(source, cache="off", **options) as mount:
        return look(mount / name)


def assert_only_times_tell(before, after):
    assert {key for key in before if before[key] != after[key]} == {"bytes", "mtime", "ctime"}


def set_mtimes(folder):
    for path in folder.rglob("*"):
        os.utime(path, (1000, 1000))


@pytest.mark.parametrize(("option", "values"), [("qkv", ["blocks", "interleaved"]), ("dtype", ["fp16", "bf16"])])
def test_an_option(ckptfs, source, option, values):
    before, after = (look_once(ckptfs, source, mp=1, **{option: value}) for value in values)
    assert before["mtime"] != after["mtime"] and before["ctime"] != after["ctime"]
    assert before["mtime"] // 10**9 == after["mtime"] // 10**9 == int((source / shard_name(1)).stat().st_mtime)


def test_the_content_of_a_rules_file(ckptfs, source, tmp_path):
    rules, seen = tmp_path / "rules.json", []
    for version in 0, 2, 0:
        rules.write_text(json.dumps({"facts": {"version": version}}))
        seen.append(look_once(ckptfs, source, mp=1, rules=rules))
    assert_only_times_tell(*seen[:2])
    assert seen[0] == seen[2]


def test_options_that_leave_the_bytes_alone(ckptfs, source):
    assert look_once(ckptfs, source, mp=1) == look_once(ckptfs, source, mp=1, heads=12, io="cached", device="cpu")


def test_a_source_rewritten_with_its_old_mtime(ckptfs, source):
    set_mtimes(source)
    mount = ckptfs.mount(source, mp=1)
    before = look(mount / SHARD)
    set_mtimes(Gpt(layers=1, seed=1).save(source, 2))
    (mount / SHARD).open().close()  # the kernel keeps stat data for a second, but not past an open
    assert_only_times_tell(before, look(mount / SHARD))


def test_another_tag_at_the_root(ckptfs, tmp_path):
    model, seen = tiny("llama"), []
    for tag in "a", "b":
        model.lm_head.weight.data += 1
        set_mtimes(saved(model, tmp_path / tag))
    for tag in "a", "b":
        (tmp_path / "latest").write_text(tag)
        seen.append(look_once(ckptfs, tmp_path, "model.safetensors", **{"as": "hf"}))
    assert_only_times_tell(*seen)


def test_the_content_of_a_given_configuration(ckptfs, tmp_path):
    source, given, seen = saved(tiny("llama"), tmp_path / "model"), tmp_path / "config.json", []
    settings = json.loads((source / "config.json").read_text())
    given.write_text(json.dumps(settings))
    params = ckptfs.mount(source, config=given, **{"as": "llama"}) / "params.json"
    for epsilon in 1e-5, 1e-6:
        given.write_text(json.dumps(settings | {"rms_norm_eps": epsilon}))
        os.utime(given, (1000, 1000))
        assert json.loads(params.read_text())["norm_eps"] == epsilon
        seen.append(look(params))
    assert_only_times_tell(*seen)


def test_a_neighbour_file(ckptfs, source):
    seen = []
    for version in 0, 2:
        shards = [shard_name(0), shard_name(1)]
        (source / "ds.json").write_text(json.dumps({"type": "Megatron", "version": version, "checkpoints": shards}))
        set_mtimes(source)
        seen.append(look_once(ckptfs, source, mp=1))
    assert_only_times_tell(*seen)


def test_a_file_that_passes_through_keeps_its_mtime(ckptfs, source):
    (source / "notes.txt").write_text("notes")
    assert look_once(ckptfs, source, "notes.txt", mp=1)["mtime"] == (source / "notes.txt").stat().st_mtime_ns


def test_rsync_copies_again_what_has_changed_and_nothing_else(ckptfs, source, tmp_path):
    for qkv, is_copied in ("blocks", True), ("blocks", False), ("interleaved", True):
        with ckptfs.mount(source, mp=1, qkv=qkv) as mount:
            command = ["rsync", "-av", "--modify-window=-1", f"{mount}/", tmp_path / "copy"]
            assert (SHARD in subprocess.check_output(command, text=True)) == is_copied
            assert contents(tmp_path / "copy") == contents(mount)
