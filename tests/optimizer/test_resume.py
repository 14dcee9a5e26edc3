"""A real DeepSpeed job is saved at TP=2, DP=2, and resumed through a mount at other sizes."""

import json
from functools import cache

import pytest
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from jobs.launch import JOB_OPTIONS, distance, launch
from optimizer.unpack import expected_state, rank_state, recut
from support.models import shard_name
from support.mounts import contents, listing
from support.trees import assert_same, load

SAVED_AFTER, STEPS = 3, 4
TAG = f"global_step{SAVED_AFTER}"
TOLERANCE = {"fp32": 1e-5, "fp16": 1e-3, "bf16": 5e-3}


def zero(stage, **settings):
    buckets = {"reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    return {"zero": stage, "config": {"zero_optimization": {"stage": stage, **buckets, **settings}}}


MODES = {
    "plain": {},
    "plain-fp16": {"dtype": "fp16"},
    "plain-bf16": {"dtype": "bf16"},
    "fused-fp16": {"dtype": "fp16", "fused": True},
    "zero1": zero(1),
    "zero1-bf16": {"zero": 1, "dtype": "bf16", "config": {"data_types": {"grad_accum_dtype": "fp32"}}},
    "zero2-fp16": zero(2) | {"dtype": "fp16"},
    "zero2-shuffled-frozen": zero(2, round_robin_gradients=True) | {"freeze": "1.mlp"},
    "zero3-subgroups-frozen": zero(3, sub_group_size=2000) | {"freeze": "1.mlp"},
    "zero3-bf16": zero(3) | {"dtype": "bf16"},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def run(mode):
        """The checkpoint, and the losses that the job went on to have."""
        folder = tmp_path_factory.mktemp(mode)
        curve = launch(4, tp=2, steps=SAVED_AFTER + STEPS, save=folder, save_after=SAVED_AFTER, **MODES[mode])
        return folder, curve[SAVED_AFTER:]

    return run


def assert_saved_alike(view, resaved):
    """The job's own files, saved right after loading, show what it would have written at that size."""
    assert listing(view) == listing(resaved)
    for name in listing(view):
        got, want = load(view / name), load(resaved / name)
        for state in got, want:
            # DeepSpeed's own slice mappings overlook the shuffle; those of a view are true.
            if state.pop("ds_config")["zero_optimization"].get("round_robin_gradients"):
                state.get("optimizer_state_dict", {}).pop("param_slice_mappings", None)
        assert_same(got, want, name, ordered=False)


@pytest.mark.parametrize(
    ("mode", "tp", "dp"),
    [
        ("plain", 4, 1),
        ("plain", 1, 3),
        ("plain-fp16", 1, 1),
        ("plain-bf16", 4, 1),
        ("fused-fp16", 1, 2),
        ("zero1", 1, 3),
        ("zero1-bf16", 1, 3),
        ("zero2-fp16", 4, 1),
        ("zero2-shuffled-frozen", 1, 3),
        ("zero3-subgroups-frozen", 1, 3),
        ("zero3-subgroups-frozen", 4, 1),
        ("zero3-bf16", 2, 1),
    ],
)
def test_the_job_follows_its_curve(ckptfs, saved, tmp_path, mode, tp, dp):
    source, uninterrupted = saved(mode)
    mount = ckptfs.mount(source, mp=tp, dp=dp, **JOB_OPTIONS)
    curve = launch(tp * dp, tp=tp, steps=STEPS, load=mount, save=tmp_path, save_after=0, **MODES[mode])
    if mode == "plain-bf16":  # rounds its moments to bf16, so that layouts soon part even from scratch
        assert distance(curve[:2], uninterrupted[:2]) < 2e-3
    else:
        assert distance(curve, uninterrupted) < TOLERANCE[MODES[mode].get("dtype", "fp32")]
    assert_saved_alike(mount / TAG, tmp_path / TAG)


def test_a_fresh_optimizer_does_not(ckptfs, saved):
    source, uninterrupted = saved("plain")
    curve = launch(1, tp=1, steps=STEPS, load=ckptfs.mount(source, mp=1, **JOB_OPTIONS), weights_only=True)
    assert distance(curve[:1], uninterrupted[:1]) < TOLERANCE["fp32"]
    assert distance(curve, uninterrupted) > max(TOLERANCE.values())


@pytest.mark.parametrize("mode", MODES)
def test_state_is_cut_like_its_parameter(ckptfs, saved, mode):
    source, _ = saved(mode)
    for tp, dp in (1, 1), (2, 2), (2, 7), (4, 3):
        mount = ckptfs.mount(source, mp=tp, dp=dp, **JOB_OPTIONS)
        for rank in range(tp):
            want = expected_state(source / TAG, 2, tp, rank)
            assert_same(rank_state(mount / TAG, rank), want, f"rank {rank} of {tp}, dp={dp}", ordered=False)


@pytest.mark.parametrize("mode", ["zero1", "zero2-shuffled-frozen", "zero3-subgroups-frozen"])
def test_zero_to_fp32_reads_a_view(ckptfs, saved, mode):
    source, _ = saved(mode)
    weights = get_fp32_state_dict_from_zero_checkpoint(str(ckptfs.mount(source, mp=1, dp=5, **JOB_OPTIONS)))
    masters = {name: tensor for (name, key), tensor in expected_state(source / TAG, 2, 1, 0).items() if key == "master"}
    assert_same({name: weights[name].detach() for name in masters}, {n: t.detach() for n, t in masters.items()})
    plain = load(ckptfs.mount(source, mp=1, optimizer="drop", **JOB_OPTIONS) / TAG / shard_name(0))
    assert_same({name: tensor.detach() for name, tensor in weights.items()}, plain["module"], ordered=False)


def test_zero3_without_its_optimizer_is_an_ordinary_checkpoint(ckptfs, saved):
    source, uninterrupted = saved("zero3-bf16")
    mount = ckptfs.mount(source, mp=4, optimizer="drop", **JOB_OPTIONS)
    assert listing(mount / TAG) == [shard_name(rank) for rank in range(4)]
    masters = [rank_state(source / TAG, rank) for rank in range(2)]
    for name, tensor in load(mount / TAG / shard_name(3))["module"].items():
        want = recut(name, [state[name, "master"].detach() for state in masters], 4, 3)
        assert_same(tensor, want.to(torch.bfloat16), name)

    whole = ckptfs.mount(source, mp=1, optimizer="drop", **JOB_OPTIONS)
    curve = launch(1, tp=1, dtype="bf16", steps=1, load=whole, weights_only=True)
    assert distance(curve, uninterrupted[:1]) < TOLERANCE["bf16"]


def test_the_job_saves_where_it_loads(ckptfs, saved, tmp_path):
    source, uninterrupted = saved("zero1")
    before = contents(source)
    curve = []
    for _ in range(2):
        with ckptfs.mount(source, mp=1, dp=2, save=tmp_path, **JOB_OPTIONS) as mount:
            curve += launch(2, tp=1, steps=STEPS // 2, load=mount, save=mount, **MODES["zero1"])
    assert distance(curve, uninterrupted) < TOLERANCE["fp32"]
    assert (tmp_path / "latest").read_text() == f"global_step{SAVED_AFTER + STEPS}"
    assert contents(source) == before


def test_zero3_converts_as_the_same_weights_without_zero_do(ckptfs, saved, tmp_path):
    source, _ = saved("zero3-bf16")
    rules = tmp_path / "rules.json"
    rules.write_text(json.dumps({"facts": {"norm_eps": 1e-5, "activation": "'gelu'", "residual_after_norm": False}}))
    plain = ckptfs.export(source, mp=1, optimizer="drop", **JOB_OPTIONS)
    direct, indirect = (ckptfs.mount(root, rules=rules, **JOB_OPTIONS, **{"as": "hf"}) for root in (source, plain))
    assert (direct / "model.safetensors").read_bytes() == (indirect / "model.safetensors").read_bytes()
