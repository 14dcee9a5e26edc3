"""Between Hugging Face and Megatron, with transformers at one end and Megatron Core's GPTModel at the other."""

from argparse import Namespace

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from convert import mcore
from convert.tiny import LLAMA_3_1, TOKENS, VOCAB, assert_logits, logits, opened, randomize, saved, tiny
from support.mounts import listing
from support.ranks import run_ranks
from support.trees import assert_same, load

TRACKER = "latest_checkpointed_iteration.txt"
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def megatron_logits(root, mp, pp, tokens):
    def rank_main(_):
        state = load(root / (root / TRACKER).read_text() / mcore.join(mp, pp) / "model_optim_rng.pt")
        model = mcore.build(state["args"])
        model.load_state_dict(state["model"], strict=True)
        output = mcore.forward(model, state["args"], tokens)
        return None if output is None else output[..., : state["args"].vocab_size]

    return run_ranks(mp * pp, rank_main)[-1]


@pytest.fixture(scope="module")
def published(request):
    """A snapshot in the hub's cache, which is a folder of symbolic links; some tokens; and their logits."""
    files = ["model.safetensors", "config.json", "tokenizer*.json", "vocab.json", "merges.txt"]
    folder = snapshot_download(request.param, allow_patterns=files)
    tokens = AutoTokenizer.from_pretrained(folder)("The last ferry came in at nine.", return_tensors="pt").input_ids
    return folder, tokens, logits(opened(folder, dtype=torch.float32), tokens)


@pytest.mark.parametrize(
    ("published", "sizes"), [(GPT2, [(4, 1), (2, 2)]), (SMOL, [(3, 1), (1, 3)])], indirect=["published"]
)
def test_a_published_model_runs_in_megatron(ckptfs, published, sizes):
    folder, tokens, expected = published
    views = ckptfs.mount(folder, cache="off")
    for mp, pp in sizes:
        view = views / f"mp{mp}-pp{pp}-as=megatron-dialect=local"
        assert_logits(megatron_logits(view, mp, pp, tokens), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("model_type", "changes", "view"),
    [
        ("gpt2", {"tie_word_embeddings": False, "activation_function": "gelu", "n_inner": 60}, {"mp": 3, "pp": 1}),
        ("llama", {"head_dim": 16, "attention_bias": True, "mlp_bias": True}, {"mp": 2, "pp": 1}),
        ("llama", {"rope_scaling": LLAMA_3_1, "rope_theta": 5e5, "max_position_embeddings": 9000}, {"mp": 1, "pp": 1}),
        ("mistral", {}, {"mp": 1, "pp": 2, "stages": "0:1:4"}),
        ("qwen2", {}, {"mp": 2, "pp": 2}),
        ("gpt_neox", {"use_parallel_residual": False}, {"mp": 2, "pp": 1}),
    ],
)
def test_there_and_back(ckptfs, tmp_path, model_type, changes, view):
    model = tiny(model_type, **changes)
    there = ckptfs.mount(saved(model, tmp_path), dialect="local", **view, **{"as": "megatron"})
    assert_logits(megatron_logits(there, view["mp"], view["pp"], TOKENS), logits(model))

    back = opened(ckptfs.mount(there, **{"as": "hf"}))
    assert_same(back.state_dict(), model.state_dict())
    assert_logits(logits(back), logits(model))


def job_args(mp, pp, **changes):
    """What a job that trains GPT-2's architecture saves."""
    return Namespace(
        **{
            "num_layers": 4,
            "hidden_size": 48,
            "ffn_hidden_size": 96,
            "num_attention_heads": 6,
            "group_query_attention": False,
            "num_query_groups": 6,
            "kv_channels": 8,
            "max_position_embeddings": 32,
            "position_embedding_type": "learned_absolute",
            "rotary_base": 50,
            "rotary_percent": 1.0,
            "use_rope_scaling": False,
            "window_size": None,
            "normalization": "LayerNorm",
            "norm_epsilon": 1e-3,
            "swiglu": False,
            "bias_gelu_fusion": True,
            "add_bias_linear": True,
            "add_qkv_bias": False,
            "untie_embeddings_and_output_weights": False,
            "vocab_size": None,
            "make_vocab_size_divisible_by": 8,
            "padded_vocab_size": 112,
            "tensor_model_parallel_size": mp,
            "pipeline_model_parallel_size": pp,
            "decoder_first_pipeline_num_layers": None,
            "decoder_last_pipeline_num_layers": None,
        }
        | changes
    )


LLAMA_ARGS = {
    "group_query_attention": True,
    "num_query_groups": 2,
    "position_embedding_type": "rope",
    "normalization": "RMSNorm",
    "swiglu": True,
    "add_bias_linear": False,
    "untie_embeddings_and_output_weights": True,
}


@pytest.mark.parametrize(
    ("model_type", "pp", "changes"),
    [("gpt2", 1, {}), ("llama", 2, LLAMA_ARGS), ("qwen2", 1, LLAMA_ARGS | {"add_qkv_bias": True})],
)
def test_what_megatron_saved_runs_in_transformers(ckptfs, tmp_path, model_type, pp, changes):
    args = job_args(2, pp, **changes)

    def save(rank):
        folder = tmp_path / "iter_0000007" / mcore.join(2, pp)
        model = randomize(mcore.build(args), seed=rank)
        for name, parameter in model.named_parameters():
            if any(word in name for word in ("layernorm", "position_embeddings", "proj.bias", "fc2.bias")):
                torch.distributed.broadcast(parameter.data, rank - rank % 2, model.pg_collection.tp)
        folder.mkdir(parents=True)
        state = {"args": args, "checkpoint_version": 3.0, "iteration": 7, "model": model.state_dict()}
        torch.save(state, folder / "model_optim_rng.pt")
        return mcore.forward(model, args, TOKENS)

    expected = run_ranks(2 * pp, save)[-1][..., :VOCAB]
    (tmp_path / TRACKER).write_text("7")
    ckptfs.refuses(tmp_path, "does not record vocab,", "vocab=", **{"as": "hf"})
    model = opened(ckptfs.mount(tmp_path, vocab=VOCAB, **{"as": "hf"}))
    assert model.config.model_type == model_type
    assert_logits(logits(model), expected)


def test_the_default_dialect_has_transformer_engines_names(ckptfs, tmp_path):
    views = ckptfs.mount(saved(tiny("gpt2"), tmp_path))
    shard = "release/mp_rank_01/model_optim_rng.pt"
    engine, local = (load(views / f"mp2-as=megatron{dialect}" / shard) for dialect in ("", "-dialect=local"))

    spec = mcore.get_gpt_layer_local_spec()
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
