"""A tensor needs a rule only where a view must cut it anew, or have it whole."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from convert.test_sources import edit_json
from convert.tiny import saved, tiny
from layout.megatron_models import Job, Megatron
from optimizer.made_up import Training, assert_files, save
from support.models import Gpt, noise, save_files, shard_name
from support.trees import assert_same, load

NOVEL = "novel.weight"


def states_with_a_novel_tensor():
    states = Gpt().states(2)
    for rank, state in enumerate(states):
        state["module"][NOVEL] = noise(f"novel {rank}", 3 + rank, 5)
    return states


def test_each_rank_keeps_its_piece_through_a_cast(ckptfs, tmp_path):
    states = states_with_a_novel_tensor()
    mount = ckptfs.mount(save_files(tmp_path, states), dtype="bf16", strict="on")
    for rank, state in enumerate(states):
        assert_same(load(mount / shard_name(rank))["module"][NOVEL], state["module"][NOVEL].bfloat16())


@pytest.mark.parametrize(
    "view", [{"mp": 1}, {"mp": 4}, {"as": "deepspeed"}, {"mp": 2, "vocab": 50, "vocab_multiple": 1024}]
)
def test_a_view_that_needs_the_cut_is_refused(ckptfs, tmp_path, view):
    ckptfs.refuses(save_files(tmp_path, states_with_a_novel_tensor()), NOVEL, "rules=FILE", **view)


def test_verify_reads_every_piece_but_compares_no_wholes(ckptfs, tmp_path):
    states = states_with_a_novel_tensor()
    sound = save_files(tmp_path / "sound", states)
    done = ckptfs.run("verify", sound)
    assert done.stdout.startswith("ok")
    assert "no rule covers 1 of its tensors" in done.stderr
    states[1]["module"][NOVEL][0, 0] = torch.nan
    spoiled = save_files(tmp_path / "spoiled", states)
    assert NOVEL in ckptfs.run("verify", spoiled, status=1).stdout
    assert NOVEL in ckptfs.run("verify", sound, spoiled, status=1).stderr


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_state_changes_its_data_parallel_size(ckptfs, tmp_path, stage):
    (tmp_path / "bare.json").write_text('{"family": "bare"}')
    source = save(tmp_path / "src", Training().zero_files(2, 3, stage=stage))
    mount = ckptfs.mount(source, dp=5, rules=tmp_path / "bare.json", strict="on")
    assert_files(mount, Training().zero_files(2, 5, stage=stage))


def test_the_scales_of_a_quantized_model_are_not_cast(ckptfs, tmp_path):
    weights = saved(tiny("llama"), tmp_path) / "model.safetensors"
    save_file(load_file(weights) | {"lm_head.weight.absmax": noise("absmax", 7)}, weights)
    assert (
        load_file(ckptfs.mount(tmp_path, dtype="bf16") / weights.name)["lm_head.weight.absmax"].dtype == torch.bfloat16
    )
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    ckptfs.refuses(tmp_path, "lm_head.weight.absmax", dtype="bf16")


def test_integer_matrices_show_that_a_model_is_quantized(ckptfs, tmp_path):
    states = states_with_a_novel_tensor()
    for state in states:
        state["module"]["novel.integers"] = torch.ones(3, 5, dtype=torch.int8)
    ckptfs.refuses(save_files(tmp_path, states), NOVEL, "rules=FILE", dtype="bf16")


def test_a_vocabulary_with_no_rule_is_not_left_unpadded(ckptfs, tmp_path):
    states = Gpt().states(2)
    for state in states:
        state["module"]["tokens.weight"] = state["module"].pop("word_embeddings.weight")
    ckptfs.refuses(save_files(tmp_path, states), "tokens.weight", mp=2, vocab=90, vocab_multiple=128)


def test_replicas_overwrites_no_tensor_of_an_expert_rank(ckptfs, tmp_path):
    def add_own(state, place):
        state["model"]["decoder.layers.0.mlp.experts.lora_a"] = noise(f"own {place[2]}", 3, 4)

    source = Megatron(layers=2, experts=6).save(tmp_path, Job(ep=2), add_own)
    ckptfs.refuses(source, "lora_a", "rules=FILE", replicas="first")
