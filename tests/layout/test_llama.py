"""Meta's consolidated.XX.pth, judged by shards cut from a whole model and by fairscale's layers."""

import json

import pytest
import torch
from fairscale.nn.model_parallel import initialize_model_parallel, layers
from torch import nn

from support.models import Gpt, noise, piece
from support.mounts import listing
from support.ranks import run_ranks
from support.trees import assert_same, load

DIM, HEADS, KV_HEADS, INNER, VOCAB = 48, 12, 6, 120, 96
KV = DIM // HEADS * KV_HEADS
LAYER = {  # name: shape, axis
    "attention.wq": ((DIM, DIM), 0),
    "attention.wk": ((KV, DIM), 0),
    "attention.wv": ((KV, DIM), 0),
    "attention.wo": ((DIM, DIM), 1),
    "feed_forward.w1": ((INNER, DIM), 0),
    "feed_forward.w2": ((DIM, INNER), 1),
    "feed_forward.w3": ((INNER, DIM), 0),
    "attention_norm": ((DIM,), None),
    "ffn_norm": ((DIM,), None),
}
DIALECTS = ["llama2", "llama3"]


def shard(dialect, mp, rank, vocab=VOCAB):
    table = {"tok_embeddings.weight": ((vocab, DIM), 1 if dialect == "llama2" else 0)}
    table |= {f"layers.{layer}.{name}.weight": cut for layer in range(2) for name, cut in LAYER.items()}
    table |= {"norm.weight": ((DIM,), None), "output.weight": ((vocab, DIM), 0), "rope.freqs": ((2,), None)}
    wholes = {name: (noise(name, *shape, dtype=torch.bfloat16), axis) for name, (shape, axis) in table.items()}
    return {name: whole if axis is None else piece(whole, axis, mp, rank) for name, (whole, axis) in wholes.items()}


def file_name(rank):
    return f"consolidated.{rank:02d}.pth"


def save(folder, dialect, mp, vocab=VOCAB, **params):
    for rank in range(mp):
        torch.save(shard(dialect, mp, rank, vocab), folder / file_name(rank))
    params = {"dim": DIM, "n_layers": 2, "n_heads": HEADS, "n_kv_heads": KV_HEADS, "vocab_size": vocab} | params
    (folder / "params.json").write_text(json.dumps(params))
    return folder


def assert_shards(folder, dialect, mp, vocab=VOCAB):
    got = [load(path, weights_only=True, mmap=True) for path in sorted(folder.path.glob("*.pth"))]
    assert_same(got, [shard(dialect, mp, rank, vocab) for rank in range(mp)])


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(("saved", "mp"), [(2, 6), (6, 1), (2, 3)])
def test_shards_show_the_embedding_axis(ckptfs, tmp_path, dialect, saved, mp):
    mount = ckptfs.mount(save(tmp_path, dialect, saved), mp=mp)
    assert "a llama checkpoint" in mount.log()
    assert_shards(mount, dialect, mp)


@pytest.mark.parametrize(
    ("dialect", "vocab", "stated"), [("llama2", VOCAB, -1), ("llama2", 32000, 32000), ("llama3", 128256, 128256)]
)
def test_the_tokenizer_tells_the_axis_of_one_shard(ckptfs, tmp_path, dialect, vocab, stated):
    assert_shards(ckptfs.mount(save(tmp_path, dialect, 1, vocab, vocab_size=stated), mp=2), dialect, 2, vocab)


def test_otherwise_one_shard_needs_a_dialect(ckptfs, tmp_path):
    source = save(tmp_path, "llama3", 1)
    ckptfs.refuses(source, "dialect=llama2", "dialect=llama3", mp=2)
    ckptfs.refuses(source, "dialect=te", "llama3", mp=2, dialect="te")
    assert_shards(ckptfs.mount(source, mp=1), "llama3", 1)
    for dialect in DIALECTS:
        assert_shards(ckptfs.mount(source, mp=3, dialect=dialect), dialect, 3)


@pytest.mark.parametrize(("saved", "dialect"), [DIALECTS, DIALECTS[::-1]])
def test_dialect_changes_the_axis(ckptfs, tmp_path, saved, dialect):
    assert_shards(ckptfs.mount(save(tmp_path, saved, 2), mp=2, dialect=dialect), dialect, 2)


def test_other_families_take_a_dialect_only_with_as(ckptfs, tmp_path):
    ckptfs.refuses(Gpt().save(tmp_path, 1), "dialect=llama3 needs as=", dialect="llama3")


def test_only_the_stale_checksums_are_hidden(ckptfs, tmp_path):
    source = save(tmp_path, "llama2", 2)
    for name in ["checklist.chk", "tokenizer_checklist.chk"]:
        (source / name).write_text("sums")
    mount = ckptfs.mount(source, mp=1)
    assert listing(mount) == [file_name(0), "params.json", "tokenizer_checklist.chk"]
    assert (mount / "params.json").read_bytes() == (source / "params.json").read_bytes()


@pytest.mark.parametrize("mp", [4, 12])
def test_a_size_that_would_cut_a_key_value_head_is_refused(ckptfs, tmp_path, mp):
    ckptfs.refuses(save(tmp_path, "llama3", 2), "6 key-value heads", "valid sizes: 1 2 3 6", mp=mp)


def test_a_missing_last_shard_is_noticed(ckptfs, tmp_path):
    (save(tmp_path, "llama3", 2) / file_name(1)).unlink()
    ckptfs.refuses(tmp_path, "restore the missing", mp=1)


def test_repeated_key_value_heads_are_refused(ckptfs, tmp_path):
    ckptfs.refuses(save(tmp_path, "llama3", 6, n_kv_heads=3), "kv_heads=3", mp=1)


def fairscale_model(dialect):
    def column(rows):
        return layers.ColumnParallelLinear(DIM, rows, bias=False, gather_output=False)

    def row(columns):
        return layers.RowParallelLinear(columns, DIM, bias=False, input_is_parallel=True)

    def block():
        attention = {"wq": column(DIM), "wk": column(KV), "wv": column(KV), "wo": row(DIM)}
        mlp = {"w1": column(INNER), "w2": row(INNER), "w3": column(INNER)}
        norms = {"attention_norm": nn.RMSNorm(DIM), "ffn_norm": nn.RMSNorm(DIM)}
        return nn.ModuleDict({"attention": nn.ModuleDict(attention), "feed_forward": nn.ModuleDict(mlp), **norms})

    embedding = layers.ParallelEmbedding if dialect == "llama2" else layers.VocabParallelEmbedding
    ends = {"tok_embeddings": embedding(VOCAB, DIM), "output": layers.ColumnParallelLinear(DIM, VOCAB, bias=False)}
    return nn.ModuleDict({**ends, "layers": nn.ModuleList([block(), block()]), "norm": nn.RMSNorm(DIM)})


def logits(dialect, mp, weights):
    initialize_model_parallel(mp, model_parallel_backend="gloo", pipeline_backend="gloo", ddp_backend="gloo")
    model = fairscale_model(dialect).double()
    del weights["rope.freqs"]
    model.load_state_dict(weights)
    x = model.tok_embeddings(torch.arange(0, VOCAB, 7))
    for layer in model.layers:
        attention, mlp, normed = layer.attention, layer.feed_forward, layer.attention_norm(x)
        q, k, v = (attention[name](normed).unflatten(1, (-1, DIM // HEADS)) for name in ["wq", "wk", "wv"])
        mixed = nn.functional.scaled_dot_product_attention(*(t.transpose(0, 1) for t in (q, k, v)), enable_gqa=True)
        x = x + attention.wo(mixed.transpose(0, 1).flatten(1))
        x = x + mlp.w2(nn.functional.silu(mlp.w1(layer.ffn_norm(x))) * mlp.w3(layer.ffn_norm(x)))
    return model.output(model.norm(x)).detach()


@pytest.mark.parametrize("dialect", DIALECTS)
def test_fairscale_computes_the_whole_models_logits(ckptfs, tmp_path, dialect):
    mount = ckptfs.mount(save(tmp_path, dialect, 2), mp=3)
    (want,) = run_ranks(1, lambda rank: logits(dialect, 1, shard(dialect, 1, rank)))
    for got in run_ranks(3, lambda rank: logits(dialect, 3, load(mount / file_name(rank)))):
        torch.testing.assert_close(got, want)
