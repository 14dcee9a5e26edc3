"""quant=fp8, fp8_block, w8a16 and w4a16, judged by compressed-tensors and transformers."""

import errno
import json
import re

import pytest
import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, CompressedTensorsConfig

from serving import tiny
from serving.reference import (
    BLOCK_CONFIG,
    assert_same_bits,
    compress,
    declared_scheme,
    encode_all,
    preset,
    projections,
    save_like,
    to_blocks,
)
from serving.tiny import EXPERTS, logits, read_json, tensors

QUANTS = ["fp8", "fp8_block", "w8a16", "w4a16"]
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 64}
MODELS = {
    "llama": {"attention_bias": True},
    "qwen3": {"head_dim": 128, "tie_word_embeddings": True, "dtype": torch.float16},
    "qwen3_moe": EXPERTS,
    "mixtral": {"num_local_experts": 2, "intermediate_size": 128},
    "phi3": {"dtype": torch.float32},
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"), "llama", num_attention_heads=8, num_key_value_heads=4)


def judge(view, original, quant, tmp_path, left=(), **changes):
    """The tensors are the reference's, the config says which they are, and transformers computes with them."""
    whole = tensors(original)
    taken = [name for name in projections(whole) if not any(word in name for word in left)]
    scheme = None if quant == "fp8_block" else preset(quant, **changes)
    stored, values = encode_all(
        whole, (lambda weight: compress(weight, scheme.weights)) if scheme else to_blocks, taken
    )
    assert_same_bits(tensors(view), stored)

    block = read_json(view / "config.json")["quantization_config"]
    matrices = {name for name, tensor in whole.items() if tensor.dim() == 2 and "embed" not in name}
    kept = {name.removesuffix(".weight") for name in matrices - set(taken)} | {"lm_head"}
    if scheme:
        assert not any(declared_scheme(block, module) for module in kept)
        declared = declared_scheme(block, taken[0].removesuffix(".weight"))
        for side in "weights", "input_activations":
            for key in "num_bits", "type", "symmetric", "strategy", "group_size", "dynamic":
                assert getattr(getattr(declared, side), key, None) == getattr(getattr(scheme, side), key, None)
    else:
        assert set(block.pop("modules_to_not_convert")) == kept and block == BLOCK_CONFIG

    how = {"quantization_config": CompressedTensorsConfig(dequantize=True)} if quant == "fp8" else {}
    assert torch.equal(logits(view, **how), logits(save_like(original, tmp_path / quant, values)))


@pytest.mark.parametrize("kind", MODELS)
def test_every_scheme(ckptfs, tmp_path, kind):
    source = tiny.save(tmp_path / "model", kind, **MODELS[kind])
    for quant in QUANTS:
        with ckptfs.mount(source, quant=quant, strict="on") as mount:
            judge(mount.path, source, quant, tmp_path)
            assert (mount / "tokenizer.json").exists()


def test_scales_belong_to_the_whole_tensor_wherever_ranks_cut_it(ckptfs, llama, tmp_path):
    sharded = ckptfs.export(llama, **{"as": "megatron"}, mp=4, pp=2)
    for quant in QUANTS:
        judge(ckptfs.mount(sharded, **{"as": "hf"}, quant=quant).path, llama, quant, tmp_path)
    ckptfs.refuses(sharded, "quant=fp8", "as=hf", quant="fp8")


def test_a_trainers_stacked_experts_get_a_tensor_each(ckptfs, tmp_path):
    original = tiny.save(tmp_path / "model", "qwen3_moe", **EXPERTS)
    state = AutoModelForCausalLM.from_pretrained(original).state_dict()
    assert "model.layers.0.mlp.experts.gate_up_proj" in state
    torch.save(state, tmp_path / "state.pt")
    mount = ckptfs.mount(tmp_path / "state.pt", **{"as": "hf"}, quant="w4a16", config=original)
    judge(mount.path, original, "w4a16", tmp_path)


def test_the_cast_comes_first_and_a_folder_name_selects_the_view(ckptfs, tmp_path):
    source = tiny.save(tmp_path / "wide", "llama", dtype=torch.float32)
    view = ckptfs.mount(source) / "mp1-bf16-fp8"
    judge(view, tiny.save(tmp_path / "narrow", "llama"), "fp8", tmp_path)


def test_rows_that_128_does_not_divide_get_a_smaller_group_or_stay(ckptfs, tmp_path):
    source = tiny.save(tmp_path / "model", "llama", hidden_size=192, intermediate_size=200)
    mount = ckptfs.mount(source, quant="w4a16")
    judge(mount.path, source, "w4a16", tmp_path, left=["down_proj"], group_size=64)
    assert "groups of 64" in mount.log() and "down_proj.weight" in mount.log()
    ckptfs.refuses(source, "_proj.weight", "divide by 128", "quant=fp8,", quant="fp8_block")


def test_layers_that_a_server_fuses_stay_unquantized_together(ckptfs, tmp_path):
    sizes = {"qk_nope_head_dim": 64, "v_head_dim": 64, "n_routed_experts": 2, "num_experts_per_tok": 1}
    groups = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "moe_intermediate_size": 128}
    source = tiny.save(tmp_path / "model", "deepseek_v3", **LATENT, **sizes, **groups)
    judge(ckptfs.mount(source, quant="fp8_block").path, source, "fp8_block", tmp_path, left=["q_a_proj", "kv_a_proj"])


def test_what_cannot_be_quantized_is_refused(ckptfs, llama, tmp_path):
    narrow = tiny.save(tmp_path / "narrow", "qwen3_moe", **EXPERTS | {"moe_intermediate_size": 96})
    ckptfs.refuses(narrow, "experts.0", "every expert", quant="fp8_block")
    stacked = tiny.save(tmp_path / "stacked", "gpt_oss", num_local_experts=2, num_experts_per_tok=1, head_dim=64)
    ckptfs.refuses(stacked, "stack of experts", quant="fp8")
    for kind in "gpt2", "starcoder2":
        config = AutoConfig.for_model(kind, vocab_size=64, hidden_size=128, num_hidden_layers=1, num_attention_heads=2)
        AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / kind)
        ckptfs.refuses(tmp_path / kind, kind, "quant_linear", quant="w8a16")
    gptq = save_like(llama, tmp_path / "gptq", tensors(llama), quantization_config={"quant_method": "gptq"})
    ckptfs.refuses(gptq, "quantization_config", quant="fp8")
    ckptfs.refuses(llama, "quant=fp8", "as=hf", quant="fp8", mp=2)
    ckptfs.refuses(llama, "quant=row8", "give as=megatron", quant="row8")
    ckptfs.refuses(llama, "Megatron's names", "give as=megatron", quant="row8", mp=2)
    ckptfs.mount(llama, quant="row8", **{"as": "megatron"})


def test_a_rules_file_names_the_linear_layers_of_another_model(ckptfs, tmp_path):
    source = tiny.save(tmp_path / "model", "cohere")
    (tmp_path / "rules.json").write_text(json.dumps({"quant_linear": "*_proj.weight"}))
    judge(ckptfs.mount(source, quant="w8a16", rules=tmp_path / "rules.json").path, source, "w8a16", tmp_path)


@pytest.mark.parametrize("quant", [*QUANTS, "q8_0", "q4_k_m"])
def test_a_weight_that_is_not_finite_fails_the_read_by_name(ckptfs, llama, tmp_path, quant):
    weights = tensors(llama)
    weights["model.layers.1.mlp.up_proj.weight"][130, 7] = float("nan")
    mount = ckptfs.mount(save_like(llama, tmp_path / "model", weights), quant=quant)
    with pytest.raises(OSError) as failure:
        next(mount.path.glob("model.*")).read_bytes()
    assert failure.value.errno == errno.EIO
    assert re.search(r"layers.1.mlp.up_proj.weight .* NaN|blk.1.ffn_up.weight .* NaN", mount.errors())


def test_one_weight_and_its_scales_read_little_else(ckptfs, tmp_path):
    source = tiny.save(tmp_path / "model", "llama", num_hidden_layers=48, tokenizer=None)
    mount = ckptfs.mount(source, quant="fp8_block", io="direct")
    with safe_open(mount / "model.safetensors", "pt") as file:
        for suffix in "", "_scale_inv":
            assert file.get_tensor(f"model.layers.20.mlp.up_proj.weight{suffix}").float().abs().max() > 0
    assert mount.stats()["source_bytes_read"] < (source / "model.safetensors").stat().st_size / 5


def test_a_view_of_several_files_indexes_every_tensor(ckptfs, tmp_path):
    """The source is sparse, and none of it is read."""
    rows, names = 1 << 15, [f"model.layers.{layer}.mlp.down_proj.weight" for layer in range(6)]
    size = rows * rows * 2
    header = {
        name: {"dtype": "BF16", "shape": [rows, rows], "data_offsets": [i * size, (i + 1) * size]}
        for i, name in enumerate(names)
    }
    with (tmp_path / "model.safetensors").open("wb") as file:
        text = json.dumps(header).encode()
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size * len(names))
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    mount = ckptfs.mount(tmp_path, quant="w8a16")
    index, found = read_json(mount / "model.safetensors.index.json"), {}
    for path in mount.path.glob("*.safetensors"):
        with path.open("rb") as file:
            listed = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        found |= dict.fromkeys(listed.keys() - {"__metadata__"}, path.name)
    assert index["weight_map"] == found and len(found) == 18 and len(set(found.values())) == 2
    assert index["metadata"]["total_size"] == 6 * (rows * rows + rows * rows // 64 + 16)


@pytest.mark.parametrize("quant", ["w4a16", "fp8_block"])
def test_verify_reports_the_error_of_each_weight(ckptfs, llama, quant):
    whole = tensors(llama)
    exact = {name: weight.float() for name, weight in whole.items()}
    encode = to_blocks if quant == "fp8_block" else lambda weight: compress(weight.bfloat16(), preset(quant).weights)
    _, values = encode_all(exact, encode)
    lines = ckptfs.run("verify", llama, "-o", f"quant={quant}").stdout
    reported = {
        name: float(error) for name, error in re.findall(rf"(\S+) of .* as {quant}: error ([\d.]+)% RMS", lines)
    }
    want = {name: 100 * tiny.distance(values[name], whole[name]) for name in projections(whole)}
    assert reported == pytest.approx(want, rel=0.01)


def test_the_cache_serves_the_same_bytes(ckptfs, llama):
    for quant in "fp8_block", "w4a16", "q4_k_m":
        with ckptfs.mount(llama, quant=quant) as mount:
            first = next(mount.path.glob("model.*")).read_bytes()
        with ckptfs.mount(llama, quant=quant) as mount:
            assert next(mount.path.glob("model.*")).read_bytes() == first
            assert mount.stats()["bytes_computed"] == 0


def test_a_model_saved_without_its_head_still_loads(ckptfs, tmp_path):
    tiny.build("llama", intermediate_size=144, tie_word_embeddings=True).bfloat16().model.save_pretrained(tmp_path)
    assert tiny.distance(logits(ckptfs.mount(tmp_path, quant="w8a16").path), logits(tmp_path)) < 0.1


def test_a_copy_in_floats_loses_the_config_of_the_quantized_model(ckptfs, llama, tmp_path):
    source = save_like(llama, tmp_path / "copy", tensors(llama), quantization_config=BLOCK_CONFIG)
    assert "quantization_config" not in read_json(ckptfs.mount(source, dtype="bf16") / "config.json")
    judge(ckptfs.mount(source, quant="w4a16").path, llama, "w4a16", tmp_path)
