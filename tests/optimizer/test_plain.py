"""Optimizer state without ZeRO: its wrappers, matching it to names, and what cannot be cut."""

import json

import pytest
import torch

from optimizer.made_up import Training, assert_files, save
from support.docs import code_blocks
from support.models import Gpt, save_files, shard_name
from support.trees import assert_same, load

TRAINING = Training()


def wrapped(inner, masters):
    return lambda *at: {inner: TRAINING.plain(*at), masters: TRAINING.masters(*at), "scale": torch.tensor([64.0])}


def edited(edit, training=TRAINING):
    def optimizer(mp, rank):
        saved = training.plain(mp, rank)
        edit(saved)
        return saved

    return optimizer


def key_by_address(saved):
    saved["state"] = {140_000_000_000_000 + index: entry for index, entry in saved["state"].items()}
    for group in saved["param_groups"]:
        group["params"] = [140_000_000_000_000 + index for index in group["params"]]


def use_momentum(saved):
    saved["state"] = {index: {"momentum_buffer": e["exp_avg"], "step": 7} for index, e in saved["state"].items()}


def write_rules(folder, **sections):
    path = folder / "rules.json"
    path.write_text(json.dumps({"family": "mine", "extends": "deepspeed", "detect": True, **sections}))
    return path


FORMS = {
    "adam": TRAINING.plain,
    "deepspeed": wrapped("optimizer_state_dict", "fp32_groups"),
    "glm": wrapped("optimizer_state_dict", "fp32_from_fp16"),
    "megatron": wrapped("optimizer", "fp32_from_fp16_params"),
    "fused": TRAINING.fused,
    "addresses": edited(key_by_address),
    "momentum": edited(use_momentum),
    "never updated": edited(lambda saved: saved["state"].pop(3)),
    "before any step": edited(lambda saved: saved["state"].clear()),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("saved", "mp"), [(4, 6), (3, 1)])
def test_state_follows_its_parameter(ckptfs, tmp_path, form, saved, mp):
    source = save(tmp_path, TRAINING.files(FORMS[form], saved))
    assert_files(ckptfs.mount(source, mp=mp, **TRAINING.options), TRAINING.files(FORMS[form], mp))


def test_only_half_precision_parameters_have_masters(ckptfs, tmp_path):
    training = Training()
    name = training.groups()[1][1]
    training.model.weights[name] = training.model.weights[name].float()

    def optimizer(mp, rank):
        masters = training.masters(mp, rank)
        del masters[1][1]
        return {"optimizer": training.plain(mp, rank), "fp32_from_fp16_params": masters}

    source = save(tmp_path, training.files(optimizer, 2))
    assert_files(ckptfs.mount(source, mp=3, **training.options), training.files(optimizer, 3))


def test_a_tied_head_has_no_state_of_its_own(ckptfs, tmp_path):
    training = Training(Gpt(head="tied", vocab_multiple=4))
    source = save(tmp_path, training.files(training.plain, 2))
    assert_files(ckptfs.mount(source, mp=3, **training.options), training.files(training.plain, 3))


def test_dtype_leaves_the_state_as_it_is(ckptfs, tmp_path):
    source = save(tmp_path, TRAINING.files(FORMS["glm"], 2))
    state = load(ckptfs.mount(source, mp=3, dtype="bf16", **TRAINING.options) / shard_name(1))
    assert {tensor.dtype for tensor in state["module"].values()} == {torch.bfloat16}
    assert_same(state["optimizer"], FORMS["glm"](3, 1))


def test_a_summed_bias_keeps_its_moments_on_every_rank(ckptfs, tmp_path):
    name = "transformer.layers.0.attention.dense.bias"
    place = TRAINING.groups()[1].index(name)
    index = len(TRAINING.groups()[0]) + place
    source = save(tmp_path / "source", TRAINING.files(FORMS["glm"], 2))
    rules = write_rules(tmp_path, tensors=[{"match": name, "copies": "sum"}])
    mount = ckptfs.mount(source, mp=3, rules=rules, **TRAINING.options)
    for rank, terms in enumerate([2, 0, 0]):
        saved = load(mount / shard_name(rank))["optimizer"]
        assert torch.equal(saved["fp32_from_fp16"][1][place], terms * TRAINING.tensor("master", name, 1, 0))
        assert_same(saved["optimizer_state_dict"]["state"][index]["exp_avg"], TRAINING.tensor("exp_avg", name, 1, 0))


@pytest.mark.parametrize("form", ["plain", "fused"])
def test_rules_settle_an_ambiguous_match(ckptfs, tmp_path, form):
    training = Training(frozen="layers.1.mlp")
    optimizer = getattr(training, form)
    source = save(tmp_path / "source", training.files(optimizer, 2))
    ckptfs.refuses(source, "optimizer_groups", "untrained", "optimizer=drop", mp=3, **training.options)
    assert_files(ckptfs.mount(source, mp=2, **training.options), training.files(optimizer, 2))

    documented = tmp_path / "documented.json"
    documented.write_text(code_blocks("training.md", "json")[0])
    for rules in documented, write_rules(tmp_path, untrained="*layers.1.mlp.*"):
        assert_files(ckptfs.mount(source, mp=3, rules=rules, **training.options), training.files(optimizer, 3))
    wrong = write_rules(tmp_path, optimizer_groups=["*.weight", "*.bias"])
    ckptfs.refuses(source, "not of the sizes", mp=3, rules=wrong, **training.options)


def test_param_names_settle_it_too(ckptfs, tmp_path):
    training = Training(frozen="layers.1.mlp")

    def add_names(saved):
        for group, names in zip(saved["param_groups"], training.groups()):
            group["param_names"] = [f"module.{name}" for name in names]

    optimizer = edited(add_names, training)
    source = save(tmp_path, training.files(optimizer, 2))
    assert_files(ckptfs.mount(source, mp=4, **training.options), training.files(optimizer, 4))


def test_param_names_that_name_no_tensor_are_not_followed(ckptfs, tmp_path):
    files = TRAINING.files(FORMS["megatron"], 2)
    for state in files.values():
        state["module"]["_extra_state"] = None
        state["optimizer"]["fp32_from_fp16_params"][0].pop()
        for group in state["optimizer"]["optimizer"]["param_groups"]:
            group["param_names"] = ["_extra_state"] * len(group["params"])
    ckptfs.refuses(save(tmp_path, files), "master weights for", "optimizer=drop", mp=4, **TRAINING.options)


def factor(saved):
    for entry in saved["state"].values():
        if (moment := entry.pop("exp_avg_sq")).dim() == 2:
            entry |= {"row": moment.mean(1), "column": moment.mean(0)}


def quantize(saved):
    for entry in saved["state"].values():
        entry |= {"exp_avg": entry["exp_avg"].to(torch.uint8), "absmax": torch.ones(3)}


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (factor, "factored"),
        (quantize, "8-bit"),
        (lambda saved: saved.update(history=torch.ones(5)), "history"),
        (lambda saved: saved["state"][0].update(past=[torch.ones(5)]), "past"),
        (lambda saved: saved["param_groups"].pop(), "none of its param_groups"),
        (lambda saved: saved.pop("param_groups"), "form"),
    ],
)
def test_state_that_cannot_be_cut_is_refused(ckptfs, tmp_path, edit, words):
    source = save(tmp_path, TRAINING.files(edited(edit), 2))
    ckptfs.refuses(source, words, "optimizer=drop", mp=4, **TRAINING.options)
    mount = ckptfs.mount(source, mp=4, optimizer="drop", **TRAINING.options)
    assert_files(mount, TRAINING.files(lambda *_: None, 4))


def test_parameters_that_share_their_data_do_not_share_their_moments(ckptfs, tmp_path):
    states = Gpt(head="tied", dtype=torch.float32).states(2)
    for state in states:
        params = [(name, torch.nn.Parameter(tensor)) for name, tensor in state["module"].items()]
        optimizer = torch.optim.Adam(params, lr=0.0)
        for _, param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
        state["optimizer"] = optimizer.state_dict()
    ckptfs.refuses(save_files(tmp_path, states), "final_linear.weight", "share their data", mp=1)
