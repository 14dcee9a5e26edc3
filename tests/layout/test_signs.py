"""Layouts that differ from the usual one in little or nothing but the order of rows."""

import json
import shutil
from argparse import Namespace

import pytest
import torch
import torch.distributed.checkpoint
import yaml
from safetensors.torch import load_file, save_file

from convert.tiny import TOKENS, assert_logits, logits, opened, saved, tiny
from layout.megatron_models import Job, Megatron, shard_path
from layout.pipeline_models import HEADS, HIDDEN, Pipe, layer_name, padded
from support.models import Gpt, noise, piece, shard_name
from support.trees import assert_same, load

AS_HF = {"as": "hf"}


def assert_computes(folder, model):
    assert_logits(logits(opened(folder), TOKENS % 96), logits(model, TOKENS % 96))


def interleave(turns, *parts):
    return torch.cat([part.unflatten(0, (turns, -1)) for part in parts], 1).flatten(0, 1)


def save_megatron(folder, mp, weights_of, **args):
    for rank in range(mp):
        path = shard_path(folder, Job(mp=mp), rank)
        path.parent.mkdir(parents=True)
        arguments = Namespace(tensor_model_parallel_size=mp, make_vocab_size_divisible_by=1, **args)
        torch.save({"args": arguments, "checkpoint_version": 3.0, "model": weights_of(mp, rank)}, path)
    return folder


def assert_resharded(ckptfs, folder, weights_of, sizes, **args):
    """From the first of the sizes to each of the others."""
    save_megatron(folder, sizes[0], weights_of, **args)
    for mp in sizes[1:]:
        mount = ckptfs.mount(folder, mp=mp, strict="on")
        for rank in range(mp):
            assert_same(load(shard_path(mount.path, Job(mp=mp), rank))["model"], weights_of(mp, rank), f"{rank}/{mp}")


# ---- GPT-NeoX ----


def neox_layers(model, mp, rank, by_heads, names):
    def cut(module, axis):
        return piece(module.weight, axis, mp, rank)

    layers = {0: {"word_embeddings.weight": cut(model.model.embed_tokens, 0)}}
    for index, layer in enumerate(model.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        qkv = [cut(part, 0) for part in (attention.q_proj, attention.k_proj, attention.v_proj)]
        gate, up, down = cut(mlp.gate_proj, 0), cut(mlp.up_proj, 0), cut(mlp.down_proj, 1)
        mlps = {
            "w1": {"w1": gate, "w3": up, "w2": down},
            "linear1": {"linear1": torch.cat([up, gate]), "linear2": down},
        }
        layers[2 + index] = {
            "input_layernorm.scale": layer.input_layernorm.weight.data,
            "attention.query_key_value.weight": interleave(12 // mp if by_heads else 1, *qkv),
            "attention.dense.weight": cut(attention.o_proj, 1),
            "post_attention_layernorm.scale": layer.post_attention_layernorm.weight.data,
        } | {f"mlp.{name}.weight": weight for name, weight in mlps[names].items()}
    return layers | {5: {"norm.scale": model.model.norm.weight.data}, 6: {"final_linear.weight": cut(model.lm_head, 0)}}


@pytest.mark.parametrize(
    ("names", "by_heads", "qkv"), [("w1", True, None), ("linear1", True, "interleaved"), ("linear1", False, "blocks")]
)
def test_gpt_neox_has_two_orders_of_grouped_queries(ckptfs, tmp_path, names, by_heads, qkv):
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 12, "num_key_value_heads": 6, "vocab_size": 96}
    model = tiny("llama", **sizes, rms_norm_eps=1e-8)
    args = {"num_layers": 2, "hidden_size": 48, "num_attention_heads": 12, "make_vocab_size_divisible_by": 8}
    for rank in range(2):
        for position, weights in neox_layers(model, 2, rank, by_heads, names).items():
            torch.save(weights, tmp_path / layer_name(position, rank))
        torch.save({"module": None, "mp_world_size": 2, "args": args}, tmp_path / shard_name(rank))
    config = {"num_layers": 2, "num_kv_heads": 6, "pos_emb": "rotary", "rotary_emb_base": 50, "norm": "rmsnorm"}
    (tmp_path / "configs").mkdir()
    activation = {"activation": "swiglu" if names == "linear1" else "silu"}
    (tmp_path / "configs/model.yml").write_text(yaml.safe_dump(config | activation))

    mount = ckptfs.mount(tmp_path, mp=3, vocab=96, qkv=qkv, strict="on")
    for rank in range(3):
        for position, weights in neox_layers(model, 3, rank, by_heads, names).items():
            assert_same(load(mount / layer_name(position, rank)), weights)
    assert_computes(ckptfs.mount(tmp_path, vocab=96, qkv=qkv, **AS_HF), model)
    if qkv:
        assert "qkv=interleaved for older code" in ckptfs.mount(tmp_path, mp=3, vocab=96).log()
        ckptfs.refuses(tmp_path, "14 November 2024", mp=3, vocab=96, strict="on")
        ckptfs.mount(tmp_path, dtype="bf16", strict="on")


def neox_head(mp, rank):
    whole = noise("head", 50, HIDDEN)
    return {"final_linear.weight": piece(torch.cat([whole, torch.zeros(padded(mp) - 50, HIDDEN)]), 1, mp, rank)}


def save_neox_with_its_head_by_columns(folder, mp, stated):
    model = Pipe("gpt-neox", tied=False)
    model.save(folder, mp, 1)
    for rank in range(mp):
        torch.save(neox_head(mp, rank), folder / layer_name(model.norm + 1, rank))
    if stated:
        (folder / "configs/head.yml").write_text(f"output-layer-parallelism: {stated}")
    return model.norm + 1


@pytest.mark.parametrize(("saved_mp", "stated", "mp"), [(1, "row", 4), (2, "row", 3), (2, None, 1)])
def test_gpt_neox_may_cut_its_head_by_columns_and_pad_its_rows(ckptfs, tmp_path, saved_mp, stated, mp):
    position = save_neox_with_its_head_by_columns(tmp_path, saved_mp, stated)
    mount = ckptfs.mount(tmp_path, mp=mp, vocab=50, strict="on")
    for rank in range(mp):
        assert_same(load(mount / layer_name(position, rank)), neox_head(mp, rank))


def test_a_head_that_is_not_cut_as_the_configuration_says_is_refused(ckptfs, tmp_path):
    save_neox_with_its_head_by_columns(tmp_path, 2, "column")
    ckptfs.refuses(tmp_path, "final_linear.weight", f"call for [any, {HIDDEN}]", "valid sizes: 2", mp=1, vocab=50)


@pytest.mark.parametrize(("saved_mp", "mp"), [(1, 2), (2, 3)])
def test_gpt_neox_cuts_the_norm_of_queries_and_keys_by_heads(ckptfs, tmp_path, saved_mp, mp):
    model = Pipe("gpt-neox", blocks=1)

    def block(mp, rank):
        norm = {kind: piece(noise(kind, HEADS, HIDDEN // HEADS), 0, mp, rank) for kind in ("weight", "bias")}
        return model.layer(2, mp, rank) | {f"attention.qk_layernorm.{kind}": norm[kind] for kind in norm}

    model.save(tmp_path, saved_mp, 1)
    for rank in range(saved_mp):
        torch.save(block(saved_mp, rank), tmp_path / layer_name(2, rank))
    mount = ckptfs.mount(tmp_path, mp=mp, vocab=50, strict="on")
    for rank in range(mp):
        assert_same(load(mount / layer_name(2, rank)), block(mp, rank))


# ---- Megatron-LM ----

SIZES = {"hidden_size": HIDDEN, "num_attention_heads": HEADS, "kv_channels": 2, "ffn_hidden_size": 48}


def with_own_key_value(kv_heads, is_shared):
    def weights_of(mp, rank):
        key_value = noise("kv", 2 * kv_heads * 2, HIDDEN)
        layer = {
            "layers.0.self_attention.query.weight": piece(noise("q", HIDDEN, HIDDEN), 0, mp, rank),
            "layers.0.self_attention.key_value.weight": key_value if is_shared else piece(key_value, 0, mp, rank),
            "layers.0.self_attention.dense.weight": piece(noise("o", HIDDEN, HIDDEN), 1, mp, rank),
        }
        return {"language_model": {"encoder": layer}}

    return weights_of


@pytest.mark.parametrize("sizes", [(1, 2, 4), (2, 1, 3)])
def test_one_key_value_head_is_whole_on_every_rank(ckptfs, tmp_path, sizes):
    assert_resharded(ckptfs, tmp_path, with_own_key_value(1, True), sizes, **SIZES, attention_head_type="multiquery")


def test_one_key_value_head_that_no_argument_names_is_refused(ckptfs, tmp_path):
    save_megatron(tmp_path, 1, with_own_key_value(1, True), **SIZES)
    ckptfs.refuses(tmp_path, "self_attention.key_value.weight", "[4, 24]", "call for [48, any]", mp=2)


def test_the_key_value_heads_of_megatron_deepspeed_stay_whole(ckptfs, tmp_path):
    assert_resharded(ckptfs, tmp_path, with_own_key_value(6, False), (2, 3), **SIZES, num_key_value_heads=6)
    ckptfs.refuses(tmp_path, "does not divide the 6 key-value heads", mp=4)


def with_gate_rows(mp, rank):
    qkv, gates = noise("qkv", 3 * HIDDEN, HIDDEN), noise("gates", HEADS, HIDDEN)
    rows = torch.cat([piece(qkv, 0, mp, rank), piece(gates, 0, mp, rank)])
    return {"decoder.layers.0.self_attention.linear_qkv.weight": rows}


def test_gate_rows_follow_each_ranks_qkv(ckptfs, tmp_path):
    assert_resharded(ckptfs, tmp_path, with_gate_rows, (2, 1, 3), **SIZES, head_wise_attn_gate=True)


def test_rows_after_qkv_that_no_argument_names_are_served_at_the_saved_size_only(ckptfs, tmp_path):
    save_megatron(tmp_path, 2, with_gate_rows, **SIZES)
    ckptfs.refuses(tmp_path, "linear_qkv.weight", "[84, 24]", "call for [72, 24]", "valid sizes: 2", mp=3)
    mount = ckptfs.mount(tmp_path, mp=2, strict="on")
    assert_same(load(shard_path(mount.path, Job(mp=2), 1))["model"], with_gate_rows(2, 1))


def test_a_gate_within_each_query_group_is_cut_with_the_group(ckptfs, tmp_path):
    def weights_of(mp, rank):
        return {"decoder.layers.0.self_attention.linear_qkv.weight": piece(noise("qkv", 96, HIDDEN), 0, mp, rank)}

    assert_resharded(ckptfs, tmp_path, weights_of, (2, 3), **SIZES, attention_output_gate=True)


@pytest.mark.parametrize("sections", [1, 2])
def test_experts_in_one_tensor_are_cut_within_each_expert(ckptfs, tmp_path, sections):
    def weights_of(mp, rank):
        experts = {
            "linear_fc1.weight": piece(noise("up", 6, 48 * sections, HIDDEN), 1, mp, rank, sections),
            "linear_fc1.bias": piece(noise("up bias", 6, 48 * sections), 1, mp, rank, sections),
            "linear_fc2.weight": piece(noise("down", 6, HIDDEN, 48), 2, mp, rank),
            "linear_fc2.bias": noise("down bias", 6, HIDDEN),
        }
        return {f"decoder.layers.0.mlp.experts.{name}": weight for name, weight in experts.items()}

    assert_resharded(ckptfs, tmp_path, weights_of, (2, 1, 3), **SIZES, num_experts=6, swiglu=sections == 2)
    ckptfs.refuses(tmp_path, "--moe-single-grouped-weight", ep=2)


TE = {"hidden_size": 48, "num_attention_heads": 6, "vocab_size": 96, "padded_vocab_size": 96}
TE |= {"layernorm_epsilon": 1e-3, "bias_gelu_fusion": False, "transformer_impl": "transformer_engine"}


def on_transformer_engine(model):
    body = model.transformer

    def layer(block, mp, rank):
        qkv, out, up, down = block.attn.c_attn, block.attn.c_proj, block.mlp.c_fc, block.mlp.c_proj
        return {
            **block.ln_1.state_dict(prefix="self_attention.layernorm_qkv.layer_norm_"),
            "self_attention.layernorm_qkv.weight": piece(interleave(6, *qkv.weight.T.chunk(3)), 0, mp, rank),
            "self_attention.layernorm_qkv.bias": piece(interleave(6, *qkv.bias.chunk(3)), 0, mp, rank),
            "self_attention.proj.weight": piece(out.weight.T, 1, mp, rank),
            "self_attention.proj.bias": out.bias.data,
            **block.ln_2.state_dict(prefix="layernorm_mlp.layer_norm_"),
            "layernorm_mlp.fc1_weight": piece(up.weight.T, 0, mp, rank),
            "layernorm_mlp.fc1_bias": piece(up.bias, 0, mp, rank),
            "layernorm_mlp.fc2_weight": piece(down.weight.T, 1, mp, rank),
            "layernorm_mlp.fc2_bias": down.bias.data,
        }

    def weights_of(mp, rank):
        encoder = {
            f"layers.{i}.{key}": value for i, h in enumerate(body.h) for key, value in layer(h, mp, rank).items()
        }
        embedding = {
            "word_embeddings": {"weight": piece(body.wte.weight, 0, mp, rank)},
            "position_embeddings": {"weight": body.wpe.weight.data},
        }
        encoder |= body.ln_f.state_dict(prefix="final_layernorm.")
        return {"language_model": {"embedding": embedding, "encoder": encoder}}

    return weights_of


def test_the_gpt_on_transformer_engine_is_resharded_and_converted(ckptfs, tmp_path):
    model = tiny("gpt2", vocab_size=96, n_layer=2)
    assert_resharded(ckptfs, tmp_path, on_transformer_engine(model), (2, 3), **TE)
    assert_computes(ckptfs.mount(tmp_path, **AS_HF), model)


def test_a_descriptor_that_contradicts_its_shards_is_a_doubt(ckptfs, tmp_path):
    Gpt(version=2).save(tmp_path, 2)
    descriptor = {"type": "Megatron", "version": 0, "checkpoints": [shard_name(0), shard_name(1)]}
    (tmp_path / "ds.json").write_text(json.dumps(descriptor))
    ckptfs.refuses(tmp_path, "version 0 and its shards 2", "qkv=", mp=3, strict="on")
    Gpt(version=2).assert_shards(ckptfs.mount(tmp_path, mp=3, qkv="interleaved", strict="on").path, 3)


# ---- Shapes against the configuration ----


@pytest.fixture
def llama(tmp_path):
    """A function that saves a Llama with one tensor in another shape."""

    def save(name, *shape):
        saved(tiny("llama", vocab_size=96), tmp_path)
        weights = {key: value.clone() for key, value in load_file(tmp_path / "model.safetensors").items()}
        save_file(weights | {name: noise(name, *shape)}, tmp_path / "model.safetensors")
        return tmp_path

    return save


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("self_attn.q_proj", (96, 48)),
        ("mlp.up_proj", (144, 48)),
        ("mlp.down_proj", (72, 48)),
        ("mlp.up_proj", (72, 48, 2)),
    ],
)
def test_a_tensor_of_any_layer_that_does_not_fit_where_it_is_cut_is_refused(ckptfs, llama, name, shape):
    name = f"model.layers.3.{name}.weight"
    source = llama(name, *shape)
    ckptfs.refuses(source, name, str(list(shape)), mp=2)
    assert_same(load_file(ckptfs.mount(source, dtype="fp32") / "model.safetensors")[name], noise(name, *shape))


def test_a_tensor_that_differs_on_another_axis_is_a_doubt(ckptfs, llama):
    name = "model.layers.0.self_attn.q_proj.weight"
    source = llama(name, 48, 96)
    mount = ckptfs.mount(source, mp=2)
    assert_same(load(mount / shard_name(1))["module"][name], piece(noise(name, 48, 96), 0, 2, 1))
    assert f"warning: {name}" in mount.log()
    ckptfs.refuses(source, name, mp=2, strict="on")


def test_a_replica_is_checked_too(ckptfs, tmp_path):
    """A norm over all heads together is cut with them, whereas one that each head applies is whole."""
    name = "decoder.layers.0.self_attention.q_layernorm.weight"
    assert_resharded(ckptfs, tmp_path / "head", lambda *_: {name: noise(name, 2)}, (1, 2), **SIZES)
    source = save_megatron(tmp_path / "all", 1, lambda *_: {name: noise(name, HIDDEN)}, **SIZES)
    assert f"warning: {name}" in ckptfs.mount(source, mp=2).log()
    ckptfs.refuses(source, "call for [2]", mp=2, strict="on")


def test_a_second_tower_is_cut_though_the_settings_do_not_describe_it(ckptfs, tmp_path):
    def weights_of(mp, rank):
        return {
            "vision.patches.weight": noise("patches", 12, 3),
            "vision.layers.0.mlp.linear_fc1.weight": piece(noise("up", 36, 12), 0, mp, rank),
        }

    mount = ckptfs.mount(save_megatron(tmp_path, 2, weights_of, **SIZES), mp=3, unknown="replicate")
    assert_same(load(shard_path(mount.path, Job(mp=3), 1))["model"], weights_of(3, 1))
    assert "warning: vision.layers.0.mlp.linear_fc1.weight" in mount.log()


def with_second_layer(**shapes):
    """A model whose files record no sizes."""
    model = Gpt()
    for module, shape in shapes.items():
        (name,) = (name for name in model.weights if name.endswith(f".{module}.weight") and ".1." in name)
        model.weights[name] = noise(name, *shape, dtype=model.dtype)
        model.weights[name.replace("weight", "bias")] = noise(name, shape[0], dtype=model.dtype)
    return model


@pytest.mark.parametrize(
    ("module", "rows", "fact"), [("dense_h_to_4h", 384, "mlp_is_double"), ("query_key_value", 72, "qkv_fits")]
)
def test_a_layer_that_is_fused_unlike_the_first_is_a_doubt(ckptfs, tmp_path, module, rows, fact):
    source = with_second_layer(**{module: (rows, 48)}).save(tmp_path, 1)
    ckptfs.refuses(source, module, fact, mp=2, strict="on")


def test_a_layer_that_is_only_narrower_is_no_doubt(ckptfs, tmp_path):
    model = with_second_layer(dense_h_to_4h=(96, 48), dense_4h_to_h=(48, 96))
    model.assert_shards(ckptfs.mount(model.save(tmp_path, 2), mp=3, strict="on").path, 3)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("with_config", [True, False])
def test_gpt_bigcode_is_not_cut_as_gpt2(ckptfs, tmp_path, with_config):
    weights = tiny("gpt2", vocab_size=96).state_dict()
    weights |= {name: weight.T.contiguous() for name, weight in weights.items() if ".c_" in name and weight.dim() == 2}
    torch.distributed.checkpoint.save({"model": weights}, checkpoint_id=tmp_path, no_dist=True)
    if with_config:
        (tmp_path / "config.json").write_text('{"model_type": "gpt_bigcode", "n_embd": 48, "n_head": 6}')
    ckptfs.refuses(tmp_path, "c_attn.weight", "call for [64, 48]" if with_config else "call for [48, 144]", mp=2)


# ---- Copies ----


def test_a_shard_that_is_a_copy_of_another_rank_is_a_doubt(ckptfs, tmp_path):
    source = Gpt().save(tmp_path / "src", 4)
    shutil.copy(source / shard_name(2), source / shard_name(3))
    assert f"{shard_name(3)} has the same weights as {shard_name(2)}" in ckptfs.mount(source, mp=2).log()
    ckptfs.refuses(source, shard_name(3), mp=2, strict="on")
    ckptfs.refuses(source, shard_name(3), strict="on")
    (tmp_path / "rules.json").write_text('{"facts": {"equal_shards": true}}')
    ckptfs.mount(source, mp=2, strict="on", rules=tmp_path / "rules.json")


def test_a_copy_of_another_layer_or_stage_is_a_doubt(ckptfs, tmp_path):
    layers = Pipe("bloom").save(tmp_path / "layers", 1, 2)
    shutil.copy(layers / layer_name(3, 0), layers / layer_name(4, 0))
    ckptfs.refuses(layers, layer_name(4, 0), layer_name(3, 0), mp=2, strict="on")
    job = Job(pp=6)
    stages = Megatron(layers=6).save(tmp_path / "stages", job)
    shutil.copy(shard_path(stages, job, stage=2), shard_path(stages, job, stage=3))
    ckptfs.refuses(stages, "mp_rank_00_003", "mp_rank_00_002", pp=1, strict="on")
