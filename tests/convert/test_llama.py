"""Between Hugging Face and Meta's Llama, judged by a forward pass that rotates adjacent rows as Meta's does."""

import json

import pytest
import torch
import torch.nn.functional as F

from convert.tiny import TOKENS, assert_logits, logits, opened, saved, tiny
from support.mounts import listing
from support.trees import load

DIM, VOCAB = 48, 102


def inner_size(params):
    size = int(params.get("ffn_dim_multiplier", 1) * (8 * params["dim"] // 3))
    return -(-size // params["multiple_of"]) * params["multiple_of"]


def rotate(x, theta):
    """`x` is [head, position, element]."""
    size = x.shape[-1]
    angles = torch.arange(x.shape[1])[:, None] * theta ** (-torch.arange(0, size, 2) / size)
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)


def meta_logits(folder, embedding_axis):
    """Each rank computes with its own shard alone. A sum over the ranks stands for an all-reduce."""
    params = json.loads((folder / "params.json").read_text())
    shards = [load(path, weights_only=True) for path in sorted(folder.glob("*.pth"))]
    theta = params.get("rope_theta", 10000.0)

    def norm(x, weight):
        return F.rms_norm(x, [DIM], weight, params["norm_eps"])

    def attention(x, shard, layer):
        x = norm(x, shard[f"{layer}.attention_norm.weight"])
        q, k, v = (
            F.linear(x, shard[f"{layer}.attention.w{name}.weight"]).unflatten(1, (count // len(shards), -1))
            for name, count in zip("qkv", [params["n_heads"], params["n_kv_heads"], params["n_kv_heads"]])
        )
        q, k, v = rotate(q.transpose(0, 1), theta), rotate(k.transpose(0, 1), theta), v.transpose(0, 1)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return F.linear(mixed.transpose(0, 1).flatten(1), shard[f"{layer}.attention.wo.weight"])

    def mlp(x, shard, layer):
        x = norm(x, shard[f"{layer}.ffn_norm.weight"])
        w1, w2, w3 = (shard[f"{layer}.feed_forward.w{n}.weight"] for n in (1, 2, 3))
        assert len(w1) * len(shards) == inner_size(params)
        return F.linear(F.silu(F.linear(x, w1)) * F.linear(x, w3), w2)

    x = torch.cat([shard["tok_embeddings.weight"] for shard in shards], embedding_axis)[TOKENS[0]]
    for layer in (f"layers.{n}" for n in range(params["n_layers"])):
        x = x + sum(attention(x, shard, layer) for shard in shards)
        x = x + sum(mlp(x, shard, layer) for shard in shards)
    return torch.cat([F.linear(norm(x, s["norm.weight"]), s["output.weight"]) for s in shards], 1)[None]


@pytest.mark.parametrize(
    ("dialect", "embedding_axis", "changes"),
    [
        (None, 0, {"tie_word_embeddings": True}),
        ("llama3", 0, {"intermediate_size": 200}),
        ("llama2", 1, {"rope_theta": 10000.0}),
    ],
)
def test_as_llama(ckptfs, tmp_path, dialect, embedding_axis, changes):
    model = tiny("llama", vocab_size=VOCAB, **changes)
    mount = ckptfs.mount(saved(model, tmp_path), mp=2, dialect=dialect, **{"as": "llama"})
    assert listing(mount) == ["consolidated.00.pth", "consolidated.01.pth", "generation_config.json", "params.json"]
    assert_logits(meta_logits(mount.path, embedding_axis), logits(model))


def save_meta(folder, embedding_axis, **changes):
    params = {"dim": DIM, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "multiple_of": 24, "norm_eps": 1e-3} | changes
    (folder / "params.json").write_text(json.dumps(params))
    inner = inner_size(params) // 2
    shapes = {"attention.wq": (24, DIM), "attention.wk": (12, DIM), "attention.wv": (12, DIM)}
    shapes |= {"attention.wo": (DIM, 24), "attention_norm": (DIM,), "ffn_norm": (DIM,)}
    shapes |= {"feed_forward.w1": (inner, DIM), "feed_forward.w2": (DIM, inner), "feed_forward.w3": (inner, DIM)}
    shapes = {f"layers.{n}.{name}": shape for n in range(2) for name, shape in shapes.items()}
    shapes |= {"norm": (DIM,), "output": (VOCAB // 2, DIM)}
    shapes["tok_embeddings"] = (VOCAB, DIM // 2) if embedding_axis else (VOCAB // 2, DIM)
    for rank in range(2):
        shard = {}
        for index, (name, shape) in enumerate(shapes.items()):
            generator = torch.Generator().manual_seed(2 * index + rank * (len(shape) == 2))
            shard[f"{name}.weight"] = torch.randn(shape, generator=generator) * 0.3
        torch.save(shard | {"rope.freqs": torch.ones(6)}, folder / f"consolidated.0{rank}.pth")
    return folder


@pytest.mark.parametrize(
    ("embedding_axis", "params"), [(1, {"vocab_size": -1}), (0, {"vocab_size": VOCAB, "rope_theta": 50.0})]
)
def test_as_hf(ckptfs, tmp_path, embedding_axis, params):
    mount = ckptfs.mount(save_meta(tmp_path, embedding_axis, **params), **{"as": "hf"})
    assert listing(mount) == ["config.json", "model.safetensors"]
    assert_logits(logits(opened(mount)), meta_logits(tmp_path, embedding_axis))


def test_the_factor_of_scaled_rope_is_not_guessed(ckptfs, tmp_path):
    source = save_meta(tmp_path, 0, vocab_size=VOCAB, use_scaled_rope=True)
    ckptfs.refuses(source, "does not record rotary_stretch", **{"as": "hf"})


def test_llama_3_is_not_given_the_theta_of_llama_2(ckptfs, tmp_path):
    source = ckptfs.export(saved(tiny("llama", vocab_size=128256, num_hidden_layers=1), tmp_path), **{"as": "llama"})
    params = json.loads((source / "params.json").read_text())
    del params["rope_theta"]
    (source / "params.json").write_text(json.dumps(params))
    ckptfs.refuses(source, "does not record rotary_base", **{"as": "hf"})
