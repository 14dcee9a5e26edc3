"""BLOOM, Megatron-DeepSpeed and GPT-NeoX layer files, cut from a model of transformers and viewed as=hf."""

import json
import re
import shutil
from argparse import Namespace
from collections import defaultdict
from enum import Enum

import pytest
import torch

from convert.tiny import VOCAB, assert_logits, logits, opened, tiny
from support.models import shard_name
from support.trees import assert_same

AS_HF = {"as": "hf"}
MP, LAYERS = 2, 4
SIZES = {"num_layers": LAYERS, "hidden_size": 48, "num_attention_heads": 6}


class PositionEmbeddingType(Enum):
    rotary, absolute, alibi = 1, 2, 3


def cut(name, tensor, rank, summed):
    if len(tensor) == VOCAB:
        return torch.cat([tensor, torch.ones(11, 48)]).chunk(MP)[rank]
    if isinstance(tensor, tuple):
        return torch.cat([part.chunk(MP)[rank] for part in tensor])
    if re.search(r"query_key_value|h_to_4h|w1|w3", name):
        return tensor.chunk(MP)[rank]
    if tensor.dim() == 2:
        return tensor.chunk(MP, 1)[rank]
    return tensor / MP if summed and re.search(r"(dense|4h_to_h)\.bias", name) else tensor


def save_run(root, weights, renames, first_block, state, config=None):
    """`renames` lead from the names of transformers to `<position>.<key>`. A tuple is a tensor in sections."""
    layers = defaultdict(dict)
    for name, tensor in weights.items():
        name = re.sub(r"^\w+\.(?:h|layers)\.(\d+)", lambda block: str(int(block[1]) + first_block), name)
        for old, new in renames.items():
            name = re.sub(old, new, name)
        position, key = name.split(".", 1)
        layers[int(position)][key] = tensor
    tag = root / "global_step7"
    tag.mkdir()
    summed = config and config.get("gpt-j-residual")
    for rank in range(MP):
        torch.save({"module": None, "mp_world_size": MP, "dp_world_size": 1, **state}, tag / shard_name(rank))
        for position, layer in layers.items():
            pieces = {key: cut(key, tensor, rank, summed).clone() for key, tensor in layer.items()}
            torch.save(pieces, tag / f"layer_{position:02d}-model_{rank:02d}-model_states.pt")
    if config:
        (tag / "configs").mkdir()
        (tag / "configs/model.yml").write_text(json.dumps({"num-layers": LAYERS, "model-parallel-size": MP, **config}))
    (root / "latest").write_text(tag.name)
    return root


def assert_is(mount, model):
    again = opened(mount)
    assert type(again) is type(model)
    assert_same(again.state_dict(), model.state_dict())
    assert_logits(logits(again), logits(model))


def test_bloom(ckptfs, tmp_path):
    model = tiny("bloom")
    weights = {name: tensor for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
    renames = {"transformer.word": "1.word", "embeddings_layernorm": "embeddings.norm", "transformer.ln_f": "8"}
    settings = {"layernorm_epsilon": 1e-3, "bias_gelu_fusion": True, "openai_gelu": False}
    args = Namespace(**SIZES, **settings, position_embedding_type=PositionEmbeddingType.alibi)
    state = {"args": args, "checkpoint_version": 3.0, "checkpoint_info": {"original_vocab_size": VOCAB}}
    assert_is(ckptfs.mount(save_run(tmp_path, weights, renames, 3, state), **AS_HF), model)


def interleaved(groups, parts):
    return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], 1).flatten(0, 1)


def fused_llama(model, fuse_qkv, fuse_mlp):
    weights = model.state_dict()
    for layer in (f"model.layers.{n}" for n in range(LAYERS)):
        weights[f"{layer}.qkv.weight"] = fuse_qkv(*(weights.pop(f"{layer}.self_attn.{x}_proj.weight") for x in "qkv"))
        gate, up = (weights.pop(f"{layer}.mlp.{x}_proj.weight") for x in ("gate", "up"))
        weights |= {f"{layer}.mlp.{name}.weight": tensor for name, tensor in fuse_mlp(gate, up).items()}
    return weights


def test_llama_in_megatron_deepspeed(ckptfs, tmp_path):
    model = tiny("llama")
    weights = fused_llama(
        model,
        lambda *parts: interleaved(2, parts),
        lambda gate, up: {"dense_h_to_4h": (gate, up)},
    )
    renames = {"model.embed_tokens": "1.word_embeddings", "model.norm": "6", "lm_head": "7.lm_head"}
    renames |= {"qkv": "self_attention.query_key_value", "self_attn.o_proj": "self_attention.dense"}
    renames |= {"down_proj": "dense_4h_to_h"}
    settings = {"num_key_value_heads": 2, "swiglu": True, "normalization": "rmsnorm", "layernorm_epsilon": 1e-3}
    args = Namespace(**SIZES, **settings, use_rotary_position_embeddings=True, rope_theta=50)
    args.attn_mask, args.rotary_pos_emb = torch.ones(2, 2).bool(), (torch.ones(2), torch.zeros(2))  # the job's tables
    state = {"args": args, "checkpoint_version": 3.0, "universal_checkpoint_info": {"original_vocab_size": VOCAB}}
    assert_is(ckptfs.mount(save_run(tmp_path, weights, renames, 2, state), strict="on", **AS_HF), model)


NEOX_STATE = {"args": SIZES | {"model_parallel_size": MP}}
NEOX_CONFIG = {"pos-emb": "rotary", "rotary_emb_base": 50, "no-weight-tying": True}


def save_neox(root, model, **config):
    renames = {"gpt_neox.embed_in": "0.word_embeddings", "gpt_neox.final_layer_norm": "7.norm"}
    renames |= {"embed_out|lm_head": "8.final_linear"}
    config = NEOX_CONFIG | {"rotary-pct": 0.5, "layernorm-epsilon": 0.001} | config
    return save_run(root, model.state_dict(), renames, 2, NEOX_STATE, config)


@pytest.mark.parametrize(
    ("changes", "config"),
    [
        ({"use_parallel_residual": False}, {"attention-config": [[["flash"], LAYERS]]}),
        ({"hidden_act": "gelu_new"}, {"gpt-j-residual": True, "bias-gelu-fusion": True}),
    ],
)
def test_gpt_neox(ckptfs, tmp_path, changes, config):
    model = tiny("gpt_neox", **changes)
    assert_is(ckptfs.mount(save_neox(tmp_path, model, **config), vocab=VOCAB, **AS_HF), model)


def test_biases_that_may_be_summed_are_not_taken_for_copies(ckptfs, tmp_path):
    """The ranks' terms are equal, so no check of replicas would notice."""
    model = tiny("gpt_neox")
    shutil.rmtree(save_neox(tmp_path, model, **{"gpt-j-residual": True}) / "global_step7/configs")
    facts = {"position_kind": "'rotary'", "rotary_base": 50, "rotary_fraction": 0.5, "norm_eps": 1e-3}
    facts |= {"activation": "'gelu'", "parallel_residual": True}
    rules = tmp_path / "rules.json"
    rules.write_text(json.dumps({"facts": facts}))
    ckptfs.refuses(tmp_path, "gpt_j_residual", rules=rules, vocab=VOCAB, **AS_HF)
    rules.write_text(json.dumps({"facts": facts | {"gpt_j_residual": True}}))
    assert_is(ckptfs.mount(tmp_path, rules=rules, vocab=VOCAB, **AS_HF), model)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("attention_config", [[["global", "local"], 2]]),
        ("attention_config", [[["flash", "novel"], "all"]]),
        ("activation", "softsign"),
    ],
)
def test_a_setting_that_no_map_knows_is_refused(ckptfs, tmp_path, name, value):
    save_neox(tmp_path, tiny("gpt_neox"), **{name: value})
    ckptfs.refuses(tmp_path, name, vocab=VOCAB, **AS_HF)


@pytest.mark.parametrize(
    ("fuse_mlp", "activation", "hidden_act"),
    [
        (lambda gate, up: {"linear1": (up, gate)}, "swiglu", "silu"),
        (lambda gate, up: {"linear1": (up, gate)}, "reglu", "relu"),
        (lambda gate, up: {"w1": gate, "w3": up}, "swiglu", "silu"),
    ],
)
def test_llama_in_gpt_neox(ckptfs, tmp_path, fuse_mlp, activation, hidden_act):
    """The code that had mlp.w1 gave each query head a share of the key and value rows."""
    model = tiny("llama", hidden_act=hidden_act, num_attention_heads=4)
    is_early = "w1" in fuse_mlp(0, 0)
    weights = fused_llama(model, lambda *parts: interleaved(4, parts) if is_early else parts, fuse_mlp)
    renames = {"model.embed_tokens": "0.word_embeddings", "model.norm": "7.norm", "lm_head": "8.final_linear"}
    renames |= {"qkv": "attention.query_key_value", "self_attn.o_proj": "attention.dense", "norm.weight": "norm.scale"}
    renames |= {"down_proj": "w2" if is_early else "linear2"}
    config = NEOX_CONFIG | {"norm": "rmsnorm", "rms_norm_epsilon": 0.001, "activation": activation, "num_kv_heads": 2}
    state = {"args": NEOX_STATE["args"] | {"num_attention_heads": 4}}
    assert_is(ckptfs.mount(save_run(tmp_path, weights, renames, 2, state, config), vocab=VOCAB, **AS_HF), model)
