"""A descriptor decides the layout of QKV wherever it lies, and one that cannot be used is named."""

import json
import os
import subprocess

import pytest
import torch
from deepspeed.runtime.state_dict_factory import SDLoaderFactory

from support.models import Gpt, save_files, shard_name
from support.mounts import BINARY, PATIENCE
from support.trees import assert_same, load

MODEL = Gpt(layers=1, version=2.0)
QKV = "attention.query_key_value.weight"


def state(mp, rank):
    """QKV is by head, but with no checkpoint_version the `iteration` suggests blocks."""
    return {"module": MODEL.shard(mp, rank), "iteration": 7}


def descriptor(folder="", **fields):
    shards = [os.path.join(folder, shard_name(rank)) for rank in range(2)]
    return json.dumps({"type": "Megatron", "checkpoints": shards, "version": 2.0} | fields)


@pytest.fixture
def top(tmp_path):
    save_files(tmp_path / "top/run/tag", (state(2, rank) for rank in range(2)))
    return tmp_path / "top"


def assert_right(mount, source, top):
    assert_same(load(mount / (top / "run/tag").relative_to(source) / shard_name(0)), state(1, 0))


@pytest.mark.parametrize("source", [".", "run", "run/tag"])
@pytest.mark.parametrize(("home", "listed"), [(".", "run/tag"), (".", "/was/at/run/tag"), ("run", "tag")])
def test_it_counts_wherever_it_lies(ckptfs, top, source, home, listed):
    (top / home / "a.json").write_text(descriptor(listed))
    mount = ckptfs.mount(top / source, mp=1, strict="on")
    assert_right(mount, top / source, top)
    if source in (".", home):
        loader = SDLoaderFactory.get_sd_loader_json(str(mount / os.path.relpath(home, source) / "a.json"), None)
        assert_same(loader.load(1, 0)[1], state(1, 0))
    else:
        assert not list(mount.path.rglob("*.json"))


def test_it_counts_among_many_tags(ckptfs, top):
    for step in range(100):
        (top / f"run/step{step}").mkdir()
    MODEL.save(top / "run/step0", 2)
    (top / "run/a.json").write_text(descriptor("tag"))
    (top / "run/latest").write_text("step0")
    assert_right(ckptfs.mount(top / "run", mp=1), top / "run", top)


def test_a_large_one_is_read_up_to_the_limit(ckptfs, top):
    (top / "run/tag/a.json").write_text(descriptor(note="x" * (1 << 20)))
    assert_right(ckptfs.mount(top, mp=1), top, top)
    (top / "run/tag/a.json").write_text(descriptor(note="x" * (17 << 20)))
    ckptfs.refuses(top, "a.json is too large", "qkv=", mp=1)


DAMAGED = {
    "cut in the list": descriptor()[:-20].encode(),
    "cut before the list": descriptor()[:24].encode(),
    "UTF-16": descriptor().encode("utf-16"),
    "UTF-32": descriptor().encode("utf-32-be"),
    "printed by Python": repr(json.loads(descriptor())).encode(),
    "typographic quotes": descriptor().replace('"', "\u201d").encode(),
    "no type": descriptor().replace("type", "kind").encode(),
    "no list": descriptor().replace("checkpoints", "checkpoint").encode(),
}


@pytest.mark.parametrize("damage", DAMAGED)
@pytest.mark.parametrize(("home", "source"), [("run/tag", "."), (".", "."), ("run", "run/tag")])
def test_a_damaged_one_is_refused(ckptfs, top, damage, home, source):
    (top / home / "a.json").write_bytes(DAMAGED[damage])
    ckptfs.refuses(top / source, "a.json", "DeepSpeed descriptor", mp=1)


def test_a_damaged_one_is_a_doubt_once_the_layout_is_known(ckptfs, top):
    (top / "run/tag/a.json").write_bytes(DAMAGED["cut in the list"])
    mount = ckptfs.mount(top, mp=1, qkv="interleaved")
    assert_right(mount, top, top)
    assert "a.json" in mount.log()


def test_other_broken_files_are_harmless(ckptfs, top):
    others = [
        "",
        '{"log_history": [{"loss": 2.',
        '{"model_type": "bloom", "version": 1',
        '{"type": 1, "checkpoints": 5',
    ]
    for index, text in enumerate(others):
        for home in "run", "run/tag":
            (top / home / f"{index}.json").write_text(text)
    (top / "run/tag/a.json").write_text(descriptor())
    assert_right(ckptfs.mount(top, mp=1, strict="on"), top, top)
    (top / "run/tag/a.json").unlink()
    assert ".json" not in ckptfs.mount(top, mp=1).log()


def test_an_empty_file_of_a_descriptors_name_is_a_doubt(ckptfs, top):
    (top / "run/tag/checkpoints.json").touch()
    assert "checkpoints.json" in ckptfs.mount(top, mp=1).log()
    ckptfs.mount(top, mp=1, qkv="interleaved", strict="on")


@pytest.mark.parametrize("source", ["run", "run/tag"])
def test_one_that_names_a_renamed_tag_is_refused_if_it_says_otherwise(ckptfs, top, source):
    (top / "run/a.json").write_text(descriptor("/data/global_step7"))
    ckptfs.refuses(top / source, "a.json", "global_step7", "not there", "qkv=", mp=1)
    assert_right(ckptfs.mount(top / source, mp=1, qkv="interleaved", strict="on"), top / source, top)
    (top / "run/a.json").write_text(descriptor("/data/global_step7", version=0))
    assert "a.json" not in ckptfs.mount(top / source, mp=1).log()


def test_one_of_another_tag_is_a_doubt(ckptfs, top):
    save_files(top / "run/earlier", (state(2, rank) for rank in range(2)))
    (top / "run/a.json").write_text(descriptor("earlier"))
    (top / "run/latest").write_text("tag")
    assert "a.json lists earlier/" in ckptfs.mount(top / "run", mp=1).log()


def test_one_beside_a_link_to_the_tag_is_not_passed_over(ckptfs, top, tmp_path):
    (source := tmp_path / "far/away/source").mkdir(parents=True)
    (source / "tag").symlink_to(top / "run/tag")
    (source / "a.json").write_text(descriptor("tag"))
    ckptfs.refuses(source, "a.json", "give that file as the source", mp=1)


def test_one_of_megatrons_rank_folders_is_not_passed_over(ckptfs, tmp_path):
    def nested(mp, rank):
        return {
            "language_model": {"transformer": {"layers.0." + QKV: MODEL.shard(mp, rank)["transformer.layers.0." + QKV]}}
        }

    files = [f"mp_rank_{rank:02d}/model_optim_rng.pt" for rank in range(2)]
    for rank, file in enumerate(files):
        (tmp_path / file).parent.mkdir()
        torch.save({"model": nested(2, rank), "iteration": 7}, tmp_path / file)
    (tmp_path / "a.json").write_text(descriptor(checkpoints=files))
    ckptfs.refuses(tmp_path, "a.json", "give that file as the source", mp=1)
    (listed,) = json.loads((ckptfs.mount(tmp_path / "a.json", mp=1) / "a.json").read_text())["checkpoints"]
    assert_same(load(listed)["model"], nested(1, 0))


def test_a_closed_file_is_a_doubt_only_where_the_layout_is_a_guess(ckptfs, top):
    (top / "run/tag/a.json").touch(0)
    powerless = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []

    def complaints():
        command = [*powerless, BINARY, "run", top, *ckptfs.options(mp=1), "--", "true"]
        return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=True).stderr

    assert "cannot read run/tag/a.json" in complaints()
    MODEL.save(top / "run/tag", 2)
    assert "a.json" not in complaints()
