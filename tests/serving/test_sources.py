"""Quantized Hugging Face folders as sources."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from serving import tiny
from serving.reference import BLOCK_CONFIG, assert_same_bits, compress, encode_all, preset, save_like, to_blocks
from serving.tiny import EXPERTS, logits, read_json, tensors
from support.mounts import contents
from support.trees import assert_same, load


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"), "llama")


def compressed_config(scheme, layout, **more):
    groups = {"group_0": json.loads(scheme.model_dump_json())}
    heading = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "format": layout}
    return heading | {"config_groups": groups, "ignore": ["lm_head"]} | more


def block_source(original, folder, size=(128, 128), **how):
    stored, values = encode_all(tensors(original), lambda weight: to_blocks(weight, size, **how))
    config = BLOCK_CONFIG | {"weight_block_size": list(size)}
    return save_like(original, folder, stored, quantization_config=config), values


def assert_plain(view, want):
    assert_same_bits(tensors(view), want)
    assert "quantization_config" not in read_json(view / "config.json")


def test_block_fp8_with_scales_in_another_file(ckptfs, tmp_path):
    source, want = block_source(tiny.save(tmp_path / "model", "qwen3_moe", **EXPERTS), tmp_path / "source")
    stored = tensors(source)
    (source / "model.safetensors").unlink()
    files = {name: f"model-0000{1 + ('scale' in name)}-of-00002.safetensors" for name in stored}
    for file in set(files.values()):
        save_file({name: stored[name] for name in stored if files[name] == file}, source / file, {"format": "pt"})
    (source / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    view = ckptfs.mount(source, dtype="bf16", strict="on").path
    assert_plain(view, want)
    assert torch.equal(logits(view), logits(source))


@pytest.mark.parametrize(
    ("size", "scale_type", "dtype"),
    [
        ((128, 128), torch.float32, "float32"),
        ((64, 32), torch.bfloat16, "bfloat16"),
        ((1, 96), torch.float32, "float16"),
    ],
)
def test_blocks_at_the_edges_are_smaller_and_values_are_rounded_once(ckptfs, tmp_path, size, scale_type, dtype):
    original = tiny.save(tmp_path / "model", "llama", hidden_size=192, intermediate_size=330)
    source, want = block_source(original, tmp_path / "source", size, scale_type=scale_type, dtype=getattr(torch, dtype))
    want = {name: tensor.to(getattr(torch, dtype)) for name, tensor in want.items()}
    assert_plain(ckptfs.mount(source, dtype=dtype).path, want)
    plain = save_like(original, tmp_path / "plain", want)
    for rank in "00", "01":
        file = f"mp_rank_{rank}_model_states.pt"
        shards = [load(ckptfs.mount(folder, dtype=dtype, mp=2) / file) for folder in (source, plain)]
        assert_same(*shards, ordered=False)


@pytest.mark.parametrize(
    ("quant", "changes"),
    [
        ("fp8", {}),
        ("FP8", {}),
        ("w8a16", {}),
        ("w4a16", {}),
        ("w4a16", {"group_size": 32}),
        ("w4a16", {"group_size": None, "strategy": "channel"}),
    ],
)
def test_compressed_tensors(ckptfs, llama, tmp_path, quant, changes):
    scheme = preset(quant, **changes)
    stored, want = encode_all(tensors(llama), lambda weight: compress(weight, scheme.weights))
    stored |= {f"model.layers.0.self_attn.{name}": torch.ones(1) for name in ("q_proj.input_scale", "k_scale")}
    config = compressed_config(scheme, "pack-quantized" if "w" in quant else "float-quantized")
    source = save_like(llama, tmp_path / "source", stored, quantization_config=config)
    assert_plain(ckptfs.mount(source, dtype="bf16", strict="on").path, want)


@pytest.mark.parametrize("quant", ["fp8", "fp8_block", "w8a16", "w4a16"])
def test_what_ckptfs_writes_it_reads_back(ckptfs, llama, quant):
    encode = to_blocks if quant == "fp8_block" else lambda weight: compress(weight, preset(quant).weights)
    view = ckptfs.mount(ckptfs.export(llama, quant=quant), dtype="bf16", strict="on").path
    assert_plain(view, encode_all(tensors(llama), encode)[1])


def test_fbgemm_has_a_scale_for_each_row(ckptfs, llama, tmp_path):
    stored = tensors(ckptfs.export(llama, quant="fp8"))
    source = save_like(llama, tmp_path / "model", stored, quantization_config={"quant_method": "fbgemm_fp8"})
    name = "model.layers.0.mlp.up_proj.weight"
    want = stored[name].float() * stored[f"{name}_scale"].float()
    assert torch.equal(tensors(ckptfs.mount(source, dtype="fp32").path)[name], want)


def test_mxfp4(ckptfs, tmp_path):
    sizes = {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 64, "intermediate_size": 96}
    original = tiny.save(tmp_path / "model", "gpt_oss", **sizes)
    stored, want = tensors(original), tensors(original)
    for name in [name for name in want if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, columns, rows = stored.pop(name).shape
        stored[f"{name}_blocks"] = blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        stored[f"{name}_scales"] = scales = torch.randint(115, 125, blocks.shape[:-1], dtype=torch.uint8)
        want[name] = convert_moe_packed_tensors(blocks, scales)
    source = save_like(original, tmp_path / "source", stored, quantization_config={"quant_method": "mxfp4"})
    assert_plain(ckptfs.mount(source, dtype="bf16").path, want)
    plain = save_like(original, tmp_path / "plain", want)
    assert contents(ckptfs.export(source, **{"as": "megatron"})) == contents(ckptfs.export(plain, **{"as": "megatron"}))


@pytest.mark.parametrize(
    "view",
    [{"as": "megatron", "mp": 2}, {"as": "hf", "dtype": "bf16"}, {"quant": "q8_0"}, {"quant": "w4a16"}],
    ids=str,
)
def test_every_other_view_is_that_of_the_dequantized_model(ckptfs, llama, tmp_path, view):
    source, values = block_source(llama, tmp_path / "source")
    plain = save_like(llama, tmp_path / "plain", values)
    got, want = (ckptfs.mount(folder, **view) for folder in (source, plain))
    if "w4a16" in view.values():  # it keeps the source's order of tensors
        assert_same_bits(tensors(got.path), tensors(want.path))
        assert read_json(got / "config.json") == read_json(want / "config.json")
    else:
        assert contents(got) == contents(want)
    assert ("second time" in got.log()) == ("quant" in view)


def test_an_adapter_merges_into_a_quantized_base(ckptfs, llama, tmp_path):
    base, values = block_source(llama, tmp_path / "source")
    plain = save_like(llama, tmp_path / "plain", values)
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(plain), config).save_pretrained(tmp_path / "adapter")
    got, want = (ckptfs.mount(tmp_path / "adapter", lora="merge", base=folder).path for folder in (base, plain))
    assert_plain(got, tensors(want))


def test_a_view_that_asks_for_no_floats_keeps_the_codes(ckptfs, llama, tmp_path):
    source, _ = block_source(llama, tmp_path / "source")
    view = ckptfs.mount(source, **{"as": "hf"}).path
    assert_same_bits(tensors(view), tensors(source))
    assert read_json(view / "config.json")["quantization_config"] == BLOCK_CONFIG
    ckptfs.refuses(source, "weight_scale_inv", "dtype=bf16", mp=2)


def test_what_cannot_be_undone_is_refused(ckptfs, llama, tmp_path):
    name = "model.layers.0.mlp.up_proj.weight"
    packed, _ = encode_all(tensors(llama), lambda weight: compress(weight, preset("w4a16").weights))
    blocks, _ = encode_all(tensors(llama), to_blocks)
    usual = compressed_config(preset("w4a16"), "pack-quantized")
    for serial, (stored, config, words) in enumerate(
        [
            (packed, compressed_config(preset("w4a16", symmetric=False), "pack-quantized"), "zero points"),
            (packed, compressed_config(preset("w4a16", group_size=64), "pack-quantized"), "does not fit"),
            (packed, usual | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
            (packed | {f"{name}_g_idx": torch.zeros(256, dtype=torch.int32)}, usual, "actorder"),
            (packed, {"quant_method": "gptq"}, "no rule"),
            (blocks, BLOCK_CONFIG | {"weight_block_size": [64, 64]}, "does not fit"),
            (blocks, BLOCK_CONFIG | {"weight_block_size": [0, 128]}, "weight_block_size"),
            ({key: value for key, value in blocks.items() if key != f"{name}_scale_inv"}, BLOCK_CONFIG, "no scales"),
        ]
    ):
        ckptfs.refuses(
            save_like(llama, tmp_path / str(serial), stored, quantization_config=config), words, dtype="bf16"
        )
