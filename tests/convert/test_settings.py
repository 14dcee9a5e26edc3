"""A setting that changes a model's output is carried over or refused by name, never dropped."""

import json
import shutil
from argparse import Namespace
from dataclasses import MISSING, fields

import pytest
import torch
from megatron.core.transformer import TransformerConfig

from convert.test_llama import save_meta
from convert.test_sources import edit_json
from convert.tiny import CONFIGS, LLAMA_3_1, VOCAB, logits, opened, saved, tiny
from support.mounts import contents
from support.trees import load

AS_HF, AS_MEGATRON = {"as": "hf"}, {"as": "megatron"}
FULL, SLIDING = "full_attention", "sliding_attention"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {model_type: saved(tiny(model_type), tmp_path_factory.mktemp(model_type)) for model_type in CONFIGS}


@pytest.fixture
def edited(originals, tmp_path):
    def edit(original, /, **changes):
        folder = shutil.copytree(originals[original], tmp_path / "model")
        edit_json(folder / "config.json", **changes)
        return folder

    return edit


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gpt2", {"scale_attn_weights": False}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("gpt2", {"auto_map": {"AutoModelForCausalLM": "modeling.Custom"}}),
        ("llama", {"is_causal": False}),
        ("llama", {"quantization_config": {"quant_method": "bitnet", "quantization_mode": "online"}}),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}),
        ("llama", {"transformers_weights": "ema.safetensors"}),
        ("llama", {"sliding_window": 4}),
        ("llama", {"attention_chunk_size": 4}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("llama", {"original_max_position_embeddings": 16, "rope_scaling": LLAMA_3_1}),
        ("mistral", {"layer_types": [FULL, SLIDING] * 2}),
        ("llama", {"layer_types": [FULL, "novel_attention"] * 2}),
        ("qwen2", {"layer_types": [FULL, SLIDING] * 2, "use_sliding_window": True, "sliding_window": 4}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2, "layer_types": None}),
        ("qwen2", {"rope_parameters": {FULL: {"rope_theta": 50.0}}}),
        ("bloom", {"slow_but_exact": True, "pretraining_tp": 2}),
        ("gpt_neox", {"rope_theta": 70}),
        ("gpt_neox", {"partial_rotary_factor": 1.0}),
    ],
)
def test_a_config_is_refused_by_its_first_change(ckptfs, edited, model_type, changes):
    source = edited(model_type, **changes)
    ckptfs.refuses(source, next(iter(changes)), **{"as": "megatron"})
    if "transformers_weights" in changes:
        return
    kept = ckptfs.export(source, strict="on", **AS_HF) / "config.json"
    assert json.loads(kept.read_text()) == json.loads((source / "config.json").read_text())


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gpt2", {"auto_map": {"AutoTokenizer": ["tokenization.Custom", None]}, "reorder_and_upcast_attn": True}),
        ("llama", {"rope_scaling": {}, "sliding_window": None, "partial_rotary_factor": 1.0, "pretraining_tp": 2}),
        ("mistral", {"layer_types": [SLIDING] * 4}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}),
        ("bloom", {"pretraining_tp": 2, "apply_residual_connection_post_layernorm": True}),
        ("gpt_neox", {"rope_parameters": None, "rotary_emb_base": 70, "rope_theta": 70, "rotary_pct": 1}),
    ],
)
def test_a_config_is_carried_over(ckptfs, edited, model_type, changes):
    folder = edited(model_type, **changes)
    assert torch.equal(logits(opened(ckptfs.mount(folder, **AS_HF))), logits(opened(folder)))


def test_a_size_may_be_written_as_a_float(ckptfs, originals, edited):
    sizes = {"hidden_size": 48.0, "num_hidden_layers": 4.0, "num_attention_heads": 6.0, "sliding_window": 4.0}
    got, want = (ckptfs.mount(folder, **AS_HF) for folder in (edited("mistral", **sizes), originals["mistral"]))
    assert contents(got) == contents(want)


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"hidden_size": "48"}, 'the text "48"'), ({"rms_norm_eps": "1e-3"}, "'1e-3', which is text")],
)
def test_a_number_in_quotes_is_named(ckptfs, edited, changes, words):
    ckptfs.refuses(edited("llama", **changes), words, **{"as": "megatron"})


def test_mistral_has_eight_key_value_heads_unless_it_says(ckptfs, tmp_path):
    model = tiny("mistral", hidden_size=64, num_attention_heads=16, num_key_value_heads=8)
    config = json.loads((saved(model, tmp_path) / "config.json").read_text())
    del config["num_key_value_heads"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert torch.equal(logits(opened(ckptfs.mount(tmp_path, **AS_HF))), logits(opened(tmp_path)))


def test_the_shape_of_a_family_does_not_make_its_model(ckptfs, edited, tmp_path):
    folder = edited("llama", model_type="helium")
    ckptfs.mount(folder, family="hf-llama", mp=1)
    ckptfs.refuses(folder, "ignore=model_type", family="hf-llama", **AS_HF)

    (tmp_path / "rules.json").write_text('{"convert": {"unmapped": {"model_type": false}}}')
    mount = ckptfs.mount(folder, family="hf-llama", rules=tmp_path / "rules.json", **AS_HF)
    torch.testing.assert_close(logits(opened(mount)), logits(tiny("llama")))


def test_an_adapter_is_not_left_behind(ckptfs, edited):
    folder = edited("llama")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    ckptfs.refuses(folder, "adapter_config.json", "merge", **AS_MEGATRON)


@pytest.mark.parametrize(("model_type", "is_needed"), [("llama", True), ("gpt2", False)])
def test_a_rotary_job_is_told_to_turn_position_embeddings_off(ckptfs, originals, model_type, is_needed):
    mount = ckptfs.mount(originals[model_type], **AS_MEGATRON)
    (shard,) = mount.path.rglob("*.pt")
    assert ("--no-position-embedding" in mount.log()) == is_needed != load(shard)["args"].add_position_embedding


def test_another_factor_of_scaled_rope_survives_megatron_with_a_warning(ckptfs, edited):
    folder = edited("llama", rope_scaling=LLAMA_3_1 | {"factor": 32.0, "rope_theta": 5e5})
    there = ckptfs.mount(folder, **AS_MEGATRON)
    assert "passes rope_scaling_factor=32 on" in there.log()
    assert torch.equal(logits(opened(ckptfs.mount(there, **AS_HF))), logits(opened(folder)))


@pytest.fixture
def trained(ckptfs, originals):
    """GPT-2 in a family's files. Its args hold the defaults of TransformerConfig too, as a recent job's do."""

    def train(family, **changes):
        folder = ckptfs.export(originals["gpt2"], **{"as": family})
        (shard,) = folder.rglob("*.pt")
        state = load(shard)
        defaults = {field.name: field.default for field in fields(TransformerConfig) if field.default is not MISSING}
        plain = {name: value for name, value in defaults.items() if isinstance(value, int | float | str | None)}
        torch.save(state | {"args": Namespace(**plain | vars(state["args"]) | changes)}, shard)
        return folder

    return train


@pytest.mark.parametrize(
    ("family", "changes", "word"),
    [
        ("megatron", {"spec": ["my_model.specs", "layer"]}, "spec"),
        ("megatron", {"use_te_activation_func": True, "bias_gelu_fusion": False, "openai_gelu": False}, "activation"),
        ("megatron", {"position_embedding_type": "yarn"}, "position_embedding_type"),
        ("megatron", {"softmax_scale": 0.5}, "softmax_scale"),
        ("megatron", {"use_rope_scaling": True, "rope_scaling_factor": 32, "consumed_train_samples": 9}, "factor=32"),
        ("deepspeed", {"onnx_safe": True, "openai_gelu": False}, "onnx_safe"),
    ],
)
def test_args_are_refused(ckptfs, trained, family, changes, word):
    ckptfs.refuses(trained(family, **changes), word, vocab=VOCAB, **AS_HF)


def test_args_that_megatron_core_ignores(ckptfs, trained):
    ignored = {"openai_gelu": True, "apply_residual_connection_post_layernorm": True}
    mount = ckptfs.mount(trained("megatron", bias_gelu_fusion=False, **ignored), **AS_HF)
    assert json.loads((mount / "config.json").read_text())["activation_function"] == "gelu"

    legacy = trained("deepspeed", **ignored)
    ckptfs.refuses(legacy, "residual_after_norm=true", vocab=VOCAB, **AS_MEGATRON)


def test_megatron_core_has_no_gelu_by_tanh_without_biases(ckptfs, trained):
    (shard,) = trained("deepspeed").rglob("*.pt")
    state = load(shard)
    state["module"] = {name: tensor for name, tensor in state["module"].items() if "bias" not in name or "norm" in name}
    torch.save(state, shard)
    ckptfs.refuses(shard.parent, "activation=gelu_new", vocab=VOCAB, **AS_MEGATRON)


@pytest.mark.parametrize(
    ("params", "word"),
    [
        ({"use_qk_norm": True}, "use_qk_norm"),
        ({"nope_layer_interval": 2}, "nope_layer_interval"),
        ({"sliding_window": [None, 4]}, "sliding_window"),
        ({"use_scaled_rope": True, "rope_scaling_factor": 16}, "rotary_stretch"),
        ({"use_scaled_rope": True, "rope_scaling_factor": 16, "rope_high_freq_factor": 1}, "rope_high_freq_factor"),
    ],
)
def test_metas_params_are_refused(ckptfs, tmp_path, params, word):
    ckptfs.refuses(save_meta(tmp_path, 0, vocab_size=-1, **params), word, **AS_HF)
