"""as=gguf, judged by llama.cpp: its logits against transformers', and llama-quantize's tensors."""

import json
import mmap
import re
import shutil
import time

import gguf
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText

from serving import tiny
from serving.tiny import EXPERTS, ROPE, TEXTS, distance, edit_json
from support import llama_cpp
from support.mounts import listing

GGUF = {"as": "gguf"}
PROMPT = " ".join(TEXTS[1:] + TEXTS[:1])
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = ROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = ROPE | {"rope_type": "linear", "factor": 8.0}
LONG = ROPE | {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + i / 20 for i in range(24)],
    "long_factor": [1 + i for i in range(24)],
}
GEMMA = {
    "num_hidden_layers": 7,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 8,
    "tie_word_embeddings": True,
    "rope_parameters": {"full_attention": LINEAR, "sliding_attention": ROPE | {"rope_theta": 100.0}},
}
MIXTRAL = {"num_local_experts": 8, "intermediate_size": 256}

# By a name for the test: the model type, its settings, and llama.cpp's architecture.
MODELS = {
    "llama 3": (
        "llama",
        {"rope_parameters": LLAMA3 | {"rope_theta": 5e4, "original_max_position_embeddings": 8192}}
        | {"max_position_embeddings": 16384},
        "llama",
    ),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}, "llama"),
    "llama with linear scaling": ("llama", {"rope_parameters": LINEAR, "tie_word_embeddings": True}, "llama"),
    "llama with yarn": ("llama", {"rope_parameters": YARN}, "llama"),
    "mistral": ("mistral", {"sliding_window": 256}, "llama"),
    "mixtral": ("mixtral", MIXTRAL, "llama"),
    "qwen2": ("qwen2", {"rope_parameters": YARN}, "qwen2"),
    "qwen3": ("qwen3", {"head_dim": 128, "tie_word_embeddings": True}, "qwen3"),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"num_experts": 12}, "qwen3moe"),
    "gemma 3": ("gemma3_text", GEMMA, "gemma3"),
    "gemma 3 with a cap": (
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 4, "sliding_window_pattern": 2, "final_logit_softcapping": 2.0},
        "gemma3",
    ),
    "phi3": ("phi3", {}, "phi3"),
    "phi3 with longrope": ("phi3", {"rope_parameters": LONG, "original_max_position_embeddings": 32}, "phi3"),
}


def assert_computes_alike(file, original, model=None):
    tokens = torch.tensor([Tokenizer.from_file(str(original / "tokenizer.json")).encode(PROMPT).ids])
    want = (model(tokens).logits.detach() if model else tiny.logits(original, tokens, dtype=torch.float32))[0, -1]
    got = llama_cpp.last_logits(file, PROMPT)
    has_gelu = "gemma" in tiny.read_json(original / "config.json")["model_type"]  # a table in fp16, in llama.cpp
    assert distance(got - got.mean(), want - want.mean()) < (0.003 if has_gelu else 0.0002)


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_computes_what_transformers_does(ckptfs, tmp_path, name):
    kind, settings, architecture = MODELS[name]
    source = tiny.save(tmp_path, kind, **settings)
    mount = ckptfs.mount(source, **GGUF, dtype="fp32", strict="on")
    assert [name for name in listing(mount) if "model" in name] == ["model.gguf"]
    assert llama_cpp.keys(mount / "model.gguf")["general.architecture"] == architecture
    assert_computes_alike(mount / "model.gguf", source)


def test_a_multimodal_gemma_gives_its_language_model(ckptfs, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=tiny.SETTINGS | GEMMA, vision_config=vision)
    model = tiny.randomize(AutoModelForImageTextToText.from_config(config)).eval()
    model.save_pretrained(tmp_path)
    tiny.byte_pairs(tmp_path)
    mount = ckptfs.mount(tmp_path, **GGUF, strict="on")
    assert_computes_alike(mount / "model.gguf", tmp_path, model)
    assert "language model alone" in mount.log()


@pytest.mark.parametrize("names", [{"model.*": "(model.*"}, {"model.layers.{n": "x"}], ids=["new name", "old name"])
def test_a_mistyped_pattern_of_a_language_model_is_refused(ckptfs, tmp_path, names):
    source = tiny.save(tmp_path / "source", "llama")
    edit_json(source / "config.json", model_type="mine", text_config=tiny.read_json(source / "config.json"))
    rules = tmp_path / "rules.json"
    rules.write_text(json.dumps({"facts": {"$language_models": {"mine": {"names": names}}}}))
    ckptfs.refuses(source, "$language_models", "is not a pattern", **GGUF, rules=rules)


def test_gemma_as_it_was_published(ckptfs, tmp_path):
    """Its config.json has older keys, and leaves out what is usual."""
    source = tiny.save(tmp_path, "gemma3_text", **GEMMA)
    config = tiny.read_json(source / "config.json")
    for key in "rope_parameters", "layer_types", "_sliding_window_pattern", "hidden_activation", "tie_word_embeddings":
        config.pop(key, None)
    (source / "config.json").write_text("{}")
    edit_json(source / "config.json", **config, rope_scaling={"rope_type": "linear", "factor": 8.0})
    assert_computes_alike(ckptfs.mount(source, **GGUF, dtype="fp32", strict="on") / "model.gguf", source)


@pytest.mark.parametrize("dtype", ["fp16", "bf16", None])
def test_matrices_take_the_type_and_all_else_is_float32(ckptfs, tmp_path, dtype):
    source = tiny.save(tmp_path, "qwen3_moe", dtype=torch.float16, **EXPERTS)
    file = ckptfs.mount(source, **GGUF, dtype=dtype) / "model.gguf"
    exact = llama_cpp.tensors(ckptfs.mount(source, **GGUF, dtype="fp32") / "model.gguf")
    for name, tensor in llama_cpp.tensors(file).items():
        is_wide = len(tensor.shape) == 1 or "ffn_gate_inp" in name
        assert tensor.tensor_type.name == ("F32" if is_wide else "BF16" if dtype == "bf16" else "F16")
        assert tensor.data.tobytes() == gguf.quantize(exact[name].data, tensor.tensor_type).tobytes()
    assert llama_cpp.keys(file)["general.file_type"] == (32 if dtype == "bf16" else 1)


DEEP = {"num_hidden_layers": 80, "num_attention_heads": 8, "num_key_value_heads": 1, "intermediate_size": 32}
MIXES = {
    "llama": ("llama", {"num_hidden_layers": 9, "intermediate_size": 256}, ["q8_0", "q4_0", "q4_k_m", "q6_k"]),
    "rows of 192": ("mixtral", MIXTRAL | {"hidden_size": 192, "intermediate_size": 64}, ["q4_0", "q4_k_m", "q6_k"]),
    "eight experts": ("mixtral", MIXTRAL | {"num_hidden_layers": 1}, ["q4_k_m"]),
    "tied head": ("qwen3_moe", EXPERTS | {"num_experts": 2, "tie_word_embeddings": True}, ["q4_0", "q4_k_m"]),
    "fused": ("phi3", {"num_hidden_layers": 3, "intermediate_size": 256}, ["q4_k_m"]),
    "80 layers": ("llama", DEEP, ["q4_k_m"]),
}


@pytest.mark.parametrize("name", MIXES)
def test_every_tensor_has_the_type_and_the_values_that_llama_quantize_gives(ckptfs, tmp_path, name):
    kind, settings, quants = MIXES[name]
    source = tiny.save(tmp_path / "model", kind, **settings)
    plain = ckptfs.mount(source, **GGUF) / "model.gguf"
    for quant in quants:
        llama_cpp.run("quantize", plain, tmp_path / "theirs.gguf", quant, 1)
        file = ckptfs.mount(source, **GGUF, quant=quant) / "model.gguf"
        ours, theirs = llama_cpp.tensors(file), llama_cpp.tensors(tmp_path / "theirs.gguf")
        assert {key: t.tensor_type.name for key, t in ours.items()} == {
            key: t.tensor_type.name for key, t in theirs.items()
        }
        for key, tensor in ours.items():
            pair = tensor.data, theirs[key].data
            if tensor.tensor_type.name.endswith("_K"):  # where a group's scale is zero, any codes will do
                pair = (gguf.dequantize(data, tensor.tensor_type) for data in pair)
            assert np.array_equal(*pair), f"{key} under {quant}"
        assert len({llama_cpp.keys(each)["general.file_type"] for each in (file, tmp_path / "theirs.gguf")}) == 1
    assert np.isfinite(llama_cpp.last_logits(file, PROMPT)).all()


def test_rows_that_fit_no_block_are_float16(ckptfs, tmp_path):
    mount = ckptfs.mount(tiny.save(tmp_path, "llama", intermediate_size=200), quant="q4_k_m")
    assert llama_cpp.tensors(mount / "model.gguf")["blk.0.ffn_down.weight"].tensor_type.name == "F16"
    assert "blk.0.ffn_down.weight [256, 200]" in mount.log()


def test_verify_reports_the_error_of_each_tensor(ckptfs, tmp_path):
    for settings in {"num_hidden_layers": 1}, {"hidden_size": 192, "num_hidden_layers": 1}:
        source = tiny.save(tmp_path / str(len(settings)), "mixtral", **MIXTRAL, **settings)
        exact = llama_cpp.tensors(ckptfs.mount(source, **GGUF, dtype="fp32") / "model.gguf")
        for quant in "q4_k_m", "q4_0":
            rounded = llama_cpp.tensors(ckptfs.mount(source, quant=quant) / "model.gguf")
            want = {
                (name, t.tensor_type.name.lower()): 100
                * distance(gguf.dequantize(t.data, t.tensor_type), exact[name].data.copy())
                for name, t in rounded.items()
                if t.tensor_type.name != "F32"
            }
            lines = re.findall(
                r"(\S+) of .* as (\w+): error ([\d.]+)%", ckptfs.run("verify", source, "-o", f"quant={quant}").stdout
            )
            assert {(name, kind): float(error) for name, kind, error in lines} == pytest.approx(want, abs=0.001)


def test_a_training_checkpoint_gives_the_same_file(ckptfs, tmp_path):
    source = tiny.save(tmp_path / "model", "qwen3_moe", **EXPERTS)
    sharded = ckptfs.export(source, **{"as": "megatron"}, mp=2, pp=2, ep=2)
    want = ckptfs.mount(source, quant="q4_k_m") / "model.gguf"
    got = ckptfs.mount(sharded, quant="q4_k_m", strict="on") / "model.gguf"
    ours, theirs = llama_cpp.tensors(got), llama_cpp.tensors(want)
    assert ours.keys() == theirs.keys() and all(np.array_equal(ours[name].data, theirs[name].data) for name in ours)
    assert np.array_equal(llama_cpp.last_logits(got, PROMPT), llama_cpp.last_logits(want, PROMPT))

    (sharded / "tokenizer.json").unlink()
    ckptfs.refuses(sharded, "no tokenizer.json", "config=", **GGUF)
    assert llama_cpp.keys(ckptfs.mount(sharded, quant="q4_k_m", config=source) / "model.gguf") == llama_cpp.keys(want)


@pytest.mark.parametrize(
    ("kind", "settings", "word"),
    [
        ("llama", {"hidden_act": "gelu"}, "activation"),
        ("llama", {"rope_parameters": ROPE | {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 16}}, "yarn_fast"),
        ("qwen2", MODELS["llama 3"][1], "rotary_stretch"),
        ("qwen2", {"head_dim": 32}, "head_size"),
        ("qwen3", {"attention_bias": True}, "bias"),
        ("qwen3_moe", EXPERTS | {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0]}, "expert_layers"),
        ("mistral", {"sliding_window": 16}, "ignore=sliding_window"),
        ("gemma3_text", GEMMA | {"query_pre_attn_scalar": 48}, "query_divisor"),
        ("gemma3_text", GEMMA | {"layer_types": ["sliding_attention"] + ["full_attention"] * 6}, "window_layers"),
        ("gemma2", {"head_dim": 32}, "Gemma 3"),
        ("granite", {"residual_multiplier": 0.5}, "residual_multiplier"),
        ("smollm3", {"no_rope_layer_interval": 2}, "cannot express"),
        ("cohere", {}, "model_type cohere"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(ckptfs, tmp_path, kind, settings, word):
    ckptfs.refuses(tiny.save(tmp_path, kind, tokenizer=None, **settings), word, **GGUF)


def test_a_window_can_be_ignored(ckptfs, tmp_path):
    source = tiny.save(tmp_path, "phi3", sliding_window=200)
    assert_computes_alike(
        ckptfs.mount(source, **GGUF, dtype="fp32", ignore="sliding_window", strict="on") / "model.gguf", source
    )


def test_a_gguf_file_of_the_source_can_be_mapped_shared_and_gives_way_to_the_view(ckptfs, tmp_path):
    source = tiny.save(tmp_path, "llama")
    shutil.copy(ckptfs.export(source, quant="q8_0") / "model.gguf", source / "old.gguf")
    with (ckptfs.mount(source, dtype="fp16") / "old.gguf").open("rb") as file:
        assert mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED, mmap.PROT_READ)[:] == (source / "old.gguf").read_bytes()
    assert [path.name for path in ckptfs.mount(source, **GGUF, strict="on").path.glob("*.gguf")] == ["model.gguf"]


def test_options_that_do_not_go_together_are_refused(ckptfs, tmp_path):
    source = tiny.save(tmp_path, "llama")
    ckptfs.refuses(source, "quant=q8_0", "as=gguf", quant="q8_0", **{"as": "hf"})
    ckptfs.refuses(source, "quant=fp8", "as=hf", quant="fp8", **GGUF)
    ckptfs.refuses(source, "whole tensors", mp=2, **GGUF)


def test_the_search_runs_once_though_the_cache_is_filled_later(ckptfs, tmp_path):
    """The view is larger than the chunks that the daemon keeps in memory."""
    source = tiny.save(tmp_path, "llama", vocab_size=110_000, num_hidden_layers=1)
    size, deadline = 2 * 110_000 * 210, time.monotonic() + 120
    with ckptfs.mount(source, quant="q6_k", io="direct") as mount:
        first = (mount / "model.gguf").read_bytes()
        assert (mount / "model.gguf").read_bytes() == first
        while mount.stats()["cache_bytes"] < size:  # storing waits for an idle core
            assert time.monotonic() < deadline
            time.sleep(0.05)
        assert size < mount.stats()["bytes_computed"] < len(first)
    with ckptfs.mount(source, quant="q6_k") as mount:
        assert (mount / "model.gguf").read_bytes() == first and mount.stats()["bytes_computed"] == 0
