"""Several descriptors of one checkpoint: each must lead into the view."""

import json
import os

import pytest
import torch
from deepspeed.runtime.state_dict_factory import SDLoaderFactory

from layout import test_pipeline_inference as inference
from layout.pipeline_models import Pipe, layer_name
from optimizer.made_up import Training, save
from support.models import Gpt, save_files, shard_name
from support.trees import assert_same

MODEL = Gpt(layers=1, version=2.0)


def describe(path, folder, **fields):
    shards = [os.path.join(folder, shard_name(rank)) for rank in range(2)]
    path.write_text(json.dumps({"type": "Megatron", "version": 2.0, "checkpoints": shards} | fields))


@pytest.fixture
def root(tmp_path):
    tag = save_files(tmp_path / "tag", ({"module": MODEL.shard(2, rank)} for rank in range(2)))
    describe(tag / "a.json", tag)
    return tmp_path


def assert_leads_into(mount, name, mp):
    loader = SDLoaderFactory.get_sd_loader_json(str(mount / name), None)
    assert loader.ckpt_list == [str(mount / "tag" / shard_name(rank)) for rank in range(mp)]
    assert_same(loader.load(mp, mp - 1)[1], {"module": MODEL.shard(mp, mp - 1)})


def test_all_are_rewritten_and_keep_their_own_fields(ckptfs, root):
    describe(root / "tag/b.json", "", mp_size=2, note="mine")
    describe(root / "above.json", "/where/it/was/tag")
    mount = ckptfs.mount(root, mp=3)
    for name in ("tag/a.json", "tag/b.json", "above.json"):
        assert_leads_into(mount, name, 3)
    assert {"mp_size": 3, "note": "mine"}.items() <= json.loads((mount / "tag/b.json").read_text()).items()


def test_one_that_is_written_above_a_mounted_tag(ckptfs, root):
    mount = ckptfs.mount(root, mp=3)
    describe(root / "later.json", "tag")
    assert_leads_into(mount, "later.json", 3)


@pytest.mark.parametrize(
    ("fields", "subject"),
    [
        ({"version": 0}, "version"),
        ({"type": "bloom"}, "type"),
        ({"checkpoints": [shard_name(1), shard_name(0)]}, "list of files"),
        ({"checkpoints": [shard_name(0)]}, "list of files"),
    ],
)
def test_two_that_disagree_are_refused_unless_one_is_the_source(ckptfs, root, fields, subject):
    describe(root / "tag/b.json", "", **fields)
    ckptfs.refuses(root, "a.json and b.json", f"differ in their {subject}", mp=3)
    assert "a.json" in os.listdir(ckptfs.mount(root / "tag/a.json", mp=3))


def test_each_of_the_inference_engine_keeps_its_form(ckptfs, tmp_path):
    source = inference.save(tmp_path / "src", "bloom", 2)
    first = inference.descriptor("bloom", source, 2)
    (source / "second.json").write_text(json.dumps(first))
    mount = ckptfs.mount(source, mp=3, dtype="fp32")
    expected = inference.descriptor("bloom", mount, 3) | {"dtype": "float32"}
    assert json.loads((mount / "second.json").read_text()) == expected

    (source / "non-tp.pt").unlink()
    parts = first["checkpoints"]["tp"]
    (source / inference.DESCRIPTOR).write_text(json.dumps(first | {"checkpoints": {"tp": parts}}))
    (source / "second.json").write_text(json.dumps(first | {"checkpoints": parts}))
    listed = [str(mount / name) for name in expected["checkpoints"]["tp"]]
    assert json.loads((mount / "second.json").read_text()) == expected | {"checkpoints": listed}


def test_a_converted_view_has_none(ckptfs, root):
    describe(root / "tag/b.json", "")
    describe(root / "above.json", "tag")
    rules = ckptfs.scratch / "rules.json"
    rules.write_text(json.dumps({"facts": {"norm_eps": 1e-5, "activation": "'gelu'", "residual_after_norm": False}}))
    mount = ckptfs.mount(root, heads=12, vocab=96, rules=rules, **{"as": "deepspeed"})
    assert shard_name(0) in os.listdir(mount / "release") and not list(mount.path.rglob("*.json"))


@pytest.mark.parametrize(
    ("name", "listed"),
    [("tag/a.json", [shard_name(0), shard_name(1)]), ("above.json", [f"tag/{layer_name(0, rank)}" for rank in (0, 1)])],
)
def test_one_of_a_pipelines_files_is_refused(ckptfs, tmp_path, name, listed):
    Pipe("gpt-neox", blocks=1).save(tmp_path / "tag", mp=2, pp=1)
    describe(tmp_path / name, "", checkpoints=listed)
    ckptfs.refuses(tmp_path, f"{os.path.basename(name)} lists", "gpt-neox", "move the descriptor away", mp=1)


def test_one_of_zero_3s_files_is_refused(ckptfs, tmp_path):
    save(tmp_path, Training(MODEL).zero_files(1, 1, stage=3))
    describe(tmp_path / "a.json", "", checkpoints=[f"zero_pp_rank_0_{shard_name(0)}"])
    ckptfs.refuses(tmp_path, "a.json lists", "move the descriptor away", dp=2)


def test_one_of_other_files_beside_a_pipeline_passes_through_with_them(ckptfs, tmp_path):
    Pipe("gpt-neox", blocks=1).save(tmp_path, mp=2, pp=1)
    torch.save({"module": MODEL.shard(1, 0)}, tmp_path / "merged.pt")
    describe(tmp_path / "a.json", "", checkpoints=["merged.pt"])
    mount = ckptfs.mount(tmp_path, mp=1)
    for name in "a.json", "merged.pt":
        assert (mount / name).read_bytes() == (tmp_path / name).read_bytes()
