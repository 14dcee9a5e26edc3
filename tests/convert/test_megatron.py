"""Between Hugging Face and Megatron's per-rank files, with transformers at one end and Megatron-LM at the other."""

import os
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

from convert.tiny import LLAMA_3_1, VOCAB, assert_logits, logits, opened, saved, tiny
from pretraining.models import BASE_FLAGS, FLAGS, LLAMA_FLAGS, PP2, TP2
from support.megatron_lm import TOKENS, printed_flags
from support.mounts import listing
from support.trees import assert_same, load

TRACKER = "latest_checkpointed_iteration.txt"
PUBLISHED = {"openai-community/gpt2": {"mp": 2, "pp": 2}}
if os.environ.get("CKPTFS_MODELS") == "all":
    PUBLISHED["HuggingFaceTB/SmolLM2-135M-Instruct"] = {"mp": 3, "pp": 1}


def assert_runs_in_megatron(megatron, view, ranks, model, atol=5e-5):
    """The job gets just the flags that the mount has printed."""
    want = logits(model, TOKENS)[0]
    assert_logits(megatron.logits(ranks, view, printed_flags(view.log()))[:, : want.shape[1]], want, atol)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_runs_in_megatron(ckptfs, megatron, name):
    """The source is a snapshot in the hub's cache, which is a folder of symbolic links."""
    (folder,) = {Path(hf_hub_download(name, file)).parent for file in ("model.safetensors", "config.json")}
    sizes = PUBLISHED[name]
    view = ckptfs.mount(folder, cache="off", dialect="local", dtype="fp32", **sizes, **{"as": "megatron"})
    assert_runs_in_megatron(megatron, view, sizes["mp"] * sizes["pp"], opened(folder, dtype=torch.float32), 1e-3)


@pytest.mark.parametrize(
    ("model_type", "changes", "view"),
    [
        ("gpt2", {"tie_word_embeddings": False, "activation_function": "gelu", "n_inner": 60}, {"mp": 3, "pp": 1}),
        ("llama", {"head_dim": 16, "attention_bias": True, "mlp_bias": True}, {"mp": 2, "pp": 1}),
        ("llama", {"rope_scaling": LLAMA_3_1, "rope_theta": 5e5, "max_position_embeddings": 9000}, {"mp": 1, "pp": 1}),
        ("mistral", {}, {"mp": 1, "pp": 2, "stages": "0:1:4"}),
        ("qwen2", {}, {"mp": 2, "pp": 2}),
        ("qwen3", {}, {"mp": 2, "pp": 2}),
        ("gpt_neox", {"use_parallel_residual": False}, {"mp": 2, "pp": 1}),
    ],
)
def test_there_and_back(ckptfs, megatron, tmp_path, model_type, changes, view):
    model = tiny(model_type, **changes)
    there = ckptfs.mount(saved(model, tmp_path), dialect="local", **view, **{"as": "megatron"})
    assert_runs_in_megatron(megatron, there, view["mp"] * view["pp"], model)

    back = opened(ckptfs.mount(there, **{"as": "hf"}))
    assert_same(back.state_dict(), model.state_dict())
    assert_logits(logits(back), logits(model))


@pytest.mark.parametrize(
    ("model_type", "flags", "sizes"),
    [("gpt2", BASE_FLAGS, TP2), ("qwen2", f"{LLAMA_FLAGS} --add-qkv-bias", PP2), ("mixtral", FLAGS["mixtral"], PP2)],
    ids=["gpt2", "qwen2", "mixtral"],
)
def test_what_megatron_saved_runs_in_transformers(ckptfs, megatron, tmp_path, model_type, flags, sizes):
    flags = f"{flags} {sizes} --ckpt-format torch"
    megatron.losses(2, flags, f"--exit-interval 2 --save {tmp_path}")
    ckptfs.refuses(tmp_path, "does not record vocab,", "vocab=", **{"as": "hf"})
    model = opened(ckptfs.mount(tmp_path, vocab=200, **{"as": "hf"}))
    assert model.config.model_type == model_type
    assert_logits(logits(model, TOKENS)[0], megatron.logits(2, tmp_path, flags)[:, :200], 2e-4)


def test_the_default_dialect_has_transformer_engines_names(ckptfs, tmp_path):
    views = ckptfs.mount(saved(tiny("gpt2"), tmp_path))
    shard = "release/mp_rank_01/model_optim_rng.pt"
    engine, local = (load(views / f"mp2-as=megatron{dialect}" / shard) for dialect in ("", "-dialect=local"))

    spec = get_gpt_layer_local_spec()
    renamed = {}
    for name, tensor in local["model"].items():
        for old, new in spec.submodules.sharded_state_dict_keys_map.items():
            name = name.replace(old, new)
        renamed[name] = tensor
    assert "decoder.layers.0.mlp.linear_fc1.layer_norm_bias" in renamed
    assert_same(engine["model"], renamed, ordered=False)


def test_the_folder_and_the_args(ckptfs, tmp_path):
    source = saved(tiny("llama"), tmp_path)
    mount = ckptfs.mount(source, mp=2, dtype="bf16", **{"as": "megatron"})
    shards = [f"release/mp_rank_0{rank}/model_optim_rng.pt" for rank in range(2)]
    assert listing(mount) == ["generation_config.json", TRACKER, *shards]

    state = load(mount / shards[0])
    args = state["args"]
    assert (state["checkpoint_version"], args.vocab_size, args.padded_vocab_size) == (3.0, VOCAB, 256)
    assert (args.bf16, args.fp16, args.tensor_model_parallel_size) == (True, False, 2)
    assert not state["model"]["output_layer.weight"][VOCAB:].any()

    finer = ckptfs.mount(source, mp=2, vocab_multiple=4, **{"as": "megatron"})
    assert load(finer / shards[0])["args"].padded_vocab_size == 104


def test_a_converted_checkpoint_knows_its_vocabulary_whatever_its_tokenizer(ckptfs, tmp_path):
    converted = ckptfs.export(saved(tiny("llama"), tmp_path), mp=2, **{"as": "megatron"})
    args = load(ckptfs.mount(converted, mp=1) / "release/mp_rank_00/model_optim_rng.pt")["args"]
    assert (args.tokenizer_type, args.padded_vocab_size) == ("HuggingFaceTokenizer", 128)
