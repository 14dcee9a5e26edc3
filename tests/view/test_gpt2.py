"""Real weights: GPT-2 in GLM's layout, run tensor-parallel from a mount and judged by transformers."""

import re

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoTokenizer, GPT2LMHeadModel

from support.docs import page, python_definitions
from support.models import GPT2_TO_MEGATRON, Gpt, shard_name
from support.trees import load

NAME = "openai-community/gpt2"
HEAD_SIZE, VOCAB, PADDED_VOCAB = 64, 50257, 50304
TEXT = (
    "The harbour was quiet when the last ferry came in. A few people stood on the pier with their bags, waiting "
    "for the rain to stop, and the owner of the small hotel across the road turned on the lights in the dining "
    "room. She had lived on the island for most of her life, and she knew that nobody would leave again before "
    "the morning."
)


@pytest.fixture(scope="module")
def gpt2():
    return GPT2LMHeadModel.from_pretrained(NAME).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def tokens():
    return torch.tensor(AutoTokenizer.from_pretrained(NAME).encode(TEXT))


@pytest.fixture(scope="module")
def expected_logits(gpt2, tokens):
    return gpt2(tokens.unsqueeze(0)).logits[0]


@pytest.fixture(scope="module")
def mount(module_ckptfs, tmp_path_factory, gpt2):
    weights = {}
    for name, tensor in gpt2.transformer.state_dict().items():
        is_conv1d = ".c_" in name  # stored as [in, out]
        for old, new in GPT2_TO_MEGATRON.items():
            name = name.replace(old, new)
        weights[name] = tensor.t() if is_conv1d else tensor
    weights["word_embeddings.weight"] = F.pad(weights["word_embeddings.weight"], (0, 0, 0, PADDED_VOCAB - VOCAB))
    model = Gpt(heads=12)
    model.weights = weights
    source = model.save_tag(tmp_path_factory.mktemp("gpt2"), 2, "release", "latest_checkpointed_iteration.txt")
    return module_ckptfs.mount(source, heads=12)


def norm(x, shard, name):
    return F.layer_norm(x, x.shape[-1:], shard[f"{name}.weight"], shard[f"{name}.bias"])


def attention(x, shard, layer):
    name = f"{layer}.attention.query_key_value"
    qkv = F.linear(norm(x, shard, f"{layer}.input_layernorm"), shard[f"{name}.weight"], shard[f"{name}.bias"])
    q, k, v = qkv.unflatten(1, (3, -1, HEAD_SIZE)).permute(1, 2, 0, 3)
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(0, 1).flatten(1)
    return F.linear(mixed, shard[f"{layer}.attention.dense.weight"])


def mlp(x, shard, layer):
    name = f"{layer}.mlp.dense_h_to_4h"
    inner = F.linear(
        norm(x, shard, f"{layer}.post_attention_layernorm"), shard[f"{name}.weight"], shard[f"{name}.bias"]
    )
    return F.linear(F.gelu(inner, approximate="tanh"), shard[f"{layer}.mlp.dense_4h_to_h.weight"])


def embed(tokens, shard, rank):
    table = shard["word_embeddings.weight"]
    local = tokens - rank * len(table)
    mine = (local >= 0) & (local < len(table))
    return table[local * mine] * mine.unsqueeze(1)


def parallel_logits(shards, tokens):
    """Each rank computes with its own shard alone. A sum over the ranks stands for an all-reduce."""
    x = sum(embed(tokens, shard, rank) for rank, shard in enumerate(shards))
    x = x + shards[-1]["position_embeddings.weight"][: len(tokens)]
    for layer in (f"transformer.layers.{index}" for index in range(12)):
        x = x + sum(attention(x, shard, layer) for shard in shards) + shards[-1][f"{layer}.attention.dense.bias"]
        x = x + sum(mlp(x, shard, layer) for shard in shards) + shards[-1][f"{layer}.mlp.dense_4h_to_h.bias"]
    parts = [F.linear(norm(x, s, "transformer.final_layernorm"), s["word_embeddings.weight"]) for s in shards]
    return torch.cat(parts, dim=1)[:, :VOCAB]


def states(mount, view, mp):
    return (load(mount / view / "release" / shard_name(rank)) for rank in range(mp))


@pytest.mark.parametrize("mp", [3, 4, 12])
def test_logits(mount, tokens, expected_logits, mp):
    shards = [state["module"] for state in states(mount, f"mp{mp}", mp)]
    torch.testing.assert_close(parallel_logits(shards, tokens), expected_logits, rtol=1e-5, atol=1e-3)


def test_the_loss_is_as_the_manual_says(mount, tokens):
    manual = python_definitions("serving.md")
    readers = {
        "mp4": lambda state: state["module"],
        "mp4-int8": manual["apply_group_scales"],
        "mp4-row8": lambda state: manual["apply_row_scales"](state, 8),
        "mp4-row4": lambda state: manual["apply_row_scales"](state, 4),
    }
    losses = {}
    for view, to_floats in readers.items():
        logits = parallel_logits(list(map(to_floats, states(mount, view, 4))), tokens)
        losses[view] = F.cross_entropy(logits[:-1], tokens[1:]).item()
    print("", *(f"| `{view}` | {loss:.3f} |" for view, loss in losses.items()), sep="\n")

    table = re.findall(r"^\| `(mp4\S*)` \| ([\d.]+) \|$", page("serving.md"), re.MULTILINE)
    assert losses == pytest.approx({view: float(loss) for view, loss in table}, abs=0.002)
