"""Stages whose optimizers have different groups. torch's own Adam and schedulers save and judge."""

from itertools import pairwise

import pytest
import torch

from layout.pipeline_models import layer_name
from optimizer.made_up import save
from support.models import noise, shard_name
from support.trees import assert_same, load

SHAPES = {0: {"weight": (6, 4)}} | {position: {"weight": (position, 4), "bias": (4,)} for position in (1, 2, 3)}
OPTIONS = {"unknown": "replicate"}
LAYER_FILES = {
    layer_name(position, 0): {key: noise(f"{position}.{key}", *shape) for key, shape in shapes.items()}
    for position, shapes in SHAPES.items()
}


def by_decay(_, key):
    return (key == "bias"), {"lr": 0.5, "weight_decay": 0.0} if key == "bias" else {"lr": 0.25, "weight_decay": 0.1}


def by_layer(position, key):
    return (9, {"lr": 0.5}) if key == "bias" else (position, {"lr": 0.1 * position + 0.05})


def alike(_, key):
    return (key == "bias"), {"lr": 0.5}


def stage_state(positions, grouping):
    """`grouping(position, key)` gives a group's place and options."""
    groups = {}
    for position in positions:
        for key, weight in LAYER_FILES[layer_name(position, 0)].items():
            place, options = grouping(position, key)
            param = torch.nn.Parameter(weight.clone())
            param.grad = weight.clone()
            groups.setdefault(place, options | {"params": []})["params"].append(param)
    optimizer = torch.optim.Adam([groups[place] for place in sorted(groups)])
    warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))
    scheduler = torch.optim.lr_scheduler.ChainedScheduler([warmup])
    optimizer.step()
    scheduler.step()
    return {"module": None, "optimizer": optimizer.state_dict(), "lr_scheduler": scheduler.state_dict()}


def engine_files(bounds, grouping):
    stages = (range(begin, end) for begin, end in pairwise(bounds))
    return {shard_name(stage): stage_state(positions, grouping) for stage, positions in enumerate(stages)}


def assert_view(ckptfs, source, bounds, grouping):
    with ckptfs.mount(source, stages=":".join(map(str, bounds)), **OPTIONS) as mount:
        for name, state in engine_files(bounds, grouping).items():
            assert_same(load(mount / name), state, name)


def test_the_scheduler_follows_the_groups(ckptfs, tmp_path):
    source = save(tmp_path, LAYER_FILES | engine_files([0, 1, 4], by_decay))
    assert_view(ckptfs, source, [0, 4], by_decay)
    assert_view(ckptfs, source, [0, 2, 3, 4], by_decay)


def test_groups_that_no_stage_puts_in_order_are_kept_apart(ckptfs, tmp_path):
    source = save(tmp_path, LAYER_FILES | engine_files([0, 2, 4], by_layer))
    assert_view(ckptfs, source, [0, 1, 2, 3, 4], by_layer)
    ckptfs.refuses(source, "no stage records the order", "optimizer=drop", pp=1, **OPTIONS)


def test_groups_with_the_same_options_are_told_by_their_place_alone(ckptfs, tmp_path):
    assert_view(ckptfs, save(tmp_path / "full", LAYER_FILES | engine_files([0, 2, 4], alike)), [0, 4], alike)
    source = save(tmp_path / "lacking", LAYER_FILES | engine_files([0, 1, 4], alike))
    ckptfs.refuses(source, shard_name(0), "lacks some of the optimizer's groups", pp=1, **OPTIONS)


@pytest.mark.parametrize("stage", [0, 1])
def test_stages_with_different_wrappers_are_refused(ckptfs, tmp_path, stage):
    files = engine_files([0, 2, 4], by_decay)
    plain = files[shard_name(stage)]["optimizer"]
    masters = [[plain["state"][index]["exp_avg"] for index in group["params"]] for group in plain["param_groups"]]
    files[shard_name(stage)]["optimizer"] = {"optimizer_state_dict": plain, "fp32_groups": masters}
    ckptfs.refuses(save(tmp_path, LAYER_FILES | files), "not of one kind", "optimizer=drop", pp=1, **OPTIONS)


def test_a_frozen_layer_is_no_use_of_the_tied_module(ckptfs, tmp_path):
    def zero_files(*stages):
        files = {}
        for stage, positions in enumerate(stages):
            named = {"tied_modules.embed.weight": LAYER_FILES[layer_name(0, 0)]["weight"]} if positions[0] else {}
            named |= {f"{at}.{key}": t for at in positions[1:] for key, t in LAYER_FILES[layer_name(at, 0)].items()}
            flat = torch.cat([tensor.flatten() for tensor in named.values()])
            adam = {"state": {0: {"exp_avg": -flat}}, "param_groups": [{"params": [0]}]}
            zero = {"base_optimizer_state": adam, "single_partition_of_fp32_groups": [flat], "zero_stage": 1}
            files[shard_name(stage)] = {"module": None, "param_shapes": [{key: t.shape for key, t in named.items()}]}
            files[f"zero_pp_rank_0_mp_rank_{stage:02d}_optim_states.pt"] = {"optimizer_state_dict": zero}
        return files

    # Whether a stage has the tied module, then the layers that it trains. Layer 2 is frozen.
    mount = ckptfs.mount(save(tmp_path, LAYER_FILES | zero_files([True, 1, 3])), stages="0:1:3:5", **OPTIONS)
    for name, state in zero_files([True], [False, 1], [True, 3]).items():
        assert_same(load(mount / name), state, name, ordered=False)
