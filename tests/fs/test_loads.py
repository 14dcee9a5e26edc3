"""A save ends in the middle of a load: the loader gets one step, or an error."""

import json
import shutil
import time

import pytest
import torch
from safetensors.torch import load_file

from convert.tiny import randomize, saved, tiny
from support.models import Gpt, save_files, shard_name
from support.mounts import BINARY, PATIENCE
from support.trees import assert_same, load

STEPS = {step: randomize(tiny("llama", vocab_size=96, num_key_value_heads=6), step) for step in (1, 2)}


@pytest.fixture
def run(tmp_path):
    """A run whose tracker names the first of two tags."""
    for step, model in STEPS.items():
        saved(model, tmp_path / f"step{step}")
    publish(tmp_path, 1)
    return tmp_path


def publish(run, step):
    (run / "latest").write_text(f"step{step}")


def step_of(folder, rank):
    """The step whose weights a rank of as=llama,mp=3 gets."""
    rows = load(folder / f"consolidated.{rank:02d}.pth")["output.weight"]
    (step,) = (step for step, model in STEPS.items() if torch.equal(rows, model.lm_head.weight.chunk(3)[rank]))
    return step


def steps_of(folder, *ranks):
    return [step_of(folder, rank) for rank in ranks]


def head_in(folder):
    return load_file(folder / "model.safetensors")["lm_head.weight"]


def assert_fails(folder, *ranks):
    for rank in ranks:
        with pytest.raises(OSError, match="Input/output"):
            step_of(folder, rank)


@pytest.fixture
def mount(ckptfs, run):
    return ckptfs.mount(run, mp=3, **{"as": "llama"})


def test_the_root_follows_the_tracker_between_loads(run, mount):
    assert steps_of(mount, 0, 0, 1, 2, 2) == [1] * 5
    publish(run, 2)
    assert steps_of(mount, 2, 1, 0) == [2] * 3


def test_the_rest_of_a_load_fails_and_the_next_gets_the_new_step(run, mount):
    assert step_of(mount, 0) == 1
    publish(run, 2)
    assert_fails(mount, 1, 1, 2)
    assert "consolidated.01.pth is now from a new save, in step2/" in mount.errors()
    assert steps_of(mount, 0, 1, 2) == [2] * 3


def test_a_rank_that_looks_into_the_first_shard_does_not_start_a_new_load(run, mount):
    assert step_of(mount, 0) == 1
    publish(run, 2)
    assert_fails(mount, 0, 1)


def test_a_tags_own_folder_is_safe(run, mount):
    assert [step_of(mount, 0), step_of(mount / "step1", 0)] == [1, 1]
    publish(run, 2)
    assert steps_of(mount / "step1", 1, 2) + steps_of(mount / "step2", 1, 2) == [1, 1, 2, 2]


def test_each_view_has_its_own_loads(ckptfs, run):
    mount = ckptfs.mount(run)
    midway, idle = mount / "mp3-as=llama", mount / "mp3-fp32-as=llama"
    assert step_of(midway, 0) == 1
    publish(run, 2)
    assert steps_of(idle, 0, 1, 2) == [2] * 3
    assert_fails(midway, 1)


def test_a_load_that_was_abandoned_is_forgotten(ckptfs, run):
    haste = {"LD_PRELOAD": str(BINARY.with_name("haste.so"))}
    mount = ckptfs.mount(run, mp=3, env=haste, **{"as": "llama"})
    assert step_of(mount, 0) == 1
    publish(run, 2)
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            assert step_of(mount, 1) == 2
            break
        except OSError:
            assert time.monotonic() < deadline


@pytest.mark.parametrize("theta", [50.0, 900.0], ids=["same", "other"])
def test_weights_are_not_served_under_another_steps_configuration(ckptfs, run, theta):
    newer = randomize(tiny("llama", vocab_size=96, num_key_value_heads=6, rope_theta=theta), 2)
    saved(newer, run / "step2")
    mount = ckptfs.mount(run, **{"as": "hf"})
    before = json.loads((mount / "config.json").read_text())
    publish(run, 2)
    assert torch.equal(head_in(mount / "step2"), newer.lm_head.weight)
    if theta != 50:
        with pytest.raises(OSError, match="Input/output"):
            (mount / "model.safetensors").read_bytes()
        assert "config.json was read from the tag before" in mount.errors()
        assert json.loads((mount / "config.json").read_text()) != before
    assert torch.equal(head_in(mount), newer.lm_head.weight)


def test_a_configuration_that_tags_share_is_not_left_from_the_tag_before(ckptfs, tmp_path):
    model = Gpt(layers=1)

    def save(tag, mp):
        """As SwissArmyTransformer does, whose one model_config.json lies beside the tags."""
        names = {name: f"transformer.{name.removeprefix('transformer.')}" for name in model.weights}
        shards = [model.shard(mp, rank) for rank in range(mp)]
        save_files(tmp_path / tag, [{"module": {names[old]: shard[old] for old in shard}} for shard in shards])
        (tmp_path / "latest").write_text(tag)

    (tmp_path / "model_config.json").write_text(json.dumps({"num_attention_heads": model.heads}))
    save("1", 2)
    mount = ckptfs.mount(tmp_path, dtype="fp32")
    assert json.loads((mount / "model_config.json").read_text())["model_parallel_size"] == 2
    save("2", 1)
    with pytest.raises(OSError, match="Input/output"):
        load(mount / "2" / shard_name(0))
    assert "model_config.json was read from the tag before" in mount.errors()
    assert json.loads((mount / "model_config.json").read_text())["model_parallel_size"] == 1
    load(mount / "2" / shard_name(0))


def test_a_tag_that_is_rewritten_between_two_ranks(ckptfs, tmp_path):
    old, new = Gpt(layers=1, seed=1), Gpt(layers=1, seed=2)
    mount = ckptfs.mount(old.save(tmp_path, 2), mp=3)
    assert_same(load(mount / shard_name(0)), old.state(3, 0))
    new.save(tmp_path, 2)
    with pytest.raises(OSError, match="Input/output"):
        load(mount / shard_name(1))
    new.assert_shards(mount, 3)


def test_a_root_that_is_a_model_is_not_replaced_by_one_inside_it(ckptfs, run):
    (run / "latest").unlink()
    shutil.copy(run / "step1/model.safetensors", run)
    (run / "config.json").write_text('{"model_type": "novel"}')
    mount = ckptfs.mount(run, **{"as": "hf"})
    for name in ("config.json", "model.safetensors"):
        assert (mount / name).read_bytes() == (run / name).read_bytes()
    ckptfs.refuses(run, "model.safetensors", strict="on", **{"as": "hf"})
