"""Tiny whole models, and the shards that a job would have saved for them.

Nothing here uses ckptfs or its rules. A source and the shard expected of a view are both cut
straight from the whole model, so that a pair of opposite mistakes cannot cancel.
"""

import zlib
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch

from support.trees import assert_same, load

# Parts of transformers' GPT-2 names, and what early Megatron and GLM call them.
GPT2_TO_MEGATRON = {
    "wte": "word_embeddings",
    "wpe": "position_embeddings",
    "ln_f": "transformer.final_layernorm",
    "h.": "transformer.layers.",
    "ln_1": "input_layernorm",
    "ln_2": "post_attention_layernorm",
    "attn.c_attn": "attention.query_key_value",
    "attn.c_proj": "attention.dense",
    "mlp.c_fc": "mlp.dense_h_to_4h",
    "mlp.c_proj": "mlp.dense_4h_to_h",
}


def shard_name(rank):
    return f"mp_rank_{rank:02d}_model_states.pt"


def noise(label, *shape, dtype=torch.float32):
    """Random values that depend on the label and shape alone."""
    generator = torch.Generator().manual_seed(zlib.crc32(label.encode()))
    return torch.randn(shape, generator=generator).to(dtype)


def piece(whole, axis, mp, rank, sections=1):
    """A rank's slice of each of the equal sections along an axis, in a storage of its own."""
    assert whole.shape[axis] % (sections * mp) == 0
    return torch.cat([section.chunk(mp, axis)[rank] for section in whole.chunk(sections, axis)], axis)


def qkv_piece(whole, heads, version, mp, rank):
    """A rank's heads of a [Q][K][V] tensor, in the row order of a Megatron checkpoint version."""
    mine = piece(whole.unflatten(0, (3, heads, -1)), 1, mp, rank)  # [qkv][head][element]
    order = {0: (0, 1, 2), 1: (1, 2, 0), 2: (1, 0, 2), 3: (1, 0, 2)}[version]
    return mine.permute(*order, *range(3, mine.dim())).flatten(0, 2).contiguous()


def save_files(folder, states, **how):
    """Saves one object a rank as mp_rank_XX_model_states.pt, and returns the folder."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for rank, state in enumerate(states):
        torch.save(state, folder / shard_name(rank), **how)
    return folder


@dataclass
class Gpt:
    """A GPT with the names of GLM and early Megatron. The defaults divide by 1, 2, 3, 4, 6 and 12."""

    layers: int = 2
    hidden: int = 48
    heads: int = 12
    vocab: int = 96
    positions: int = 8
    dtype: torch.dtype = torch.float16
    seed: int = 0
    version: float = 0  # of the QKV layout; 0 is saved with no checkpoint_version, as GLM does
    vocab_multiple: int | None = None  # pad with zeros to a multiple of this times mp
    head: str | None = None  # final_linear.weight: None, "tied" or "untied"
    glm130b: bool = False  # no position table, a gated MLP, and head-interleaved QKV with no version key
    key: str | None = "module"  # where the weights go; None saves them bare
    extra: dict = field(default_factory=dict)  # further top-level entries, the same on every rank

    def shapes(self):
        hidden, inner = self.hidden, 4 * self.hidden
        yield "word_embeddings.weight", (self.vocab, hidden)
        if not self.glm130b:
            yield "position_embeddings.weight", (self.positions, hidden)
        block = {
            "input_layernorm": (hidden,),
            "attention.query_key_value": (3 * hidden, hidden),
            "attention.dense": (hidden, hidden),
            "post_attention_layernorm": (hidden,),
            "mlp.dense_h_to_4h": (2 * inner if self.glm130b else inner, hidden),
            "mlp.dense_4h_to_h": (hidden, inner),
        }
        modules = {f"layers.{layer}.{name}": shape for layer in range(self.layers) for name, shape in block.items()}
        for name, shape in (modules | {"final_layernorm": (hidden,)}).items():
            yield f"transformer.{name}.weight", shape
            yield f"transformer.{name}.bias", shape[:1]
        if self.head == "untied":
            yield "final_linear.weight", (self.vocab, hidden)

    @cached_property
    def weights(self):
        """The whole model, with QKV as [Q][K][V] and no padding. Change it to change every shard."""
        prefix = "transformer." if self.glm130b else ""
        return {
            (prefix + name if name.startswith("word_") else name): noise(
                f"{self.seed} {name}", *shape, dtype=self.dtype
            )
            for name, shape in self.shapes()
        }

    def cut(self, name, whole, mp, rank):
        if "query_key_value" in name:
            return qkv_piece(whole, self.heads, 2 if self.glm130b else self.version, mp, rank)
        if name.endswith(("word_embeddings.weight", "final_linear.weight")):
            padding = -len(whole) % (self.vocab_multiple * mp) if self.vocab_multiple else 0
            return piece(torch.cat([whole, whole.new_zeros(padding, whole.shape[1])]), 0, mp, rank)
        if "dense_h_to_4h" in name:
            return piece(whole, 0, mp, rank, sections=2 if self.glm130b else 1)
        if name.endswith(("attention.dense.weight", "dense_4h_to_h.weight")):
            return piece(whole, 1, mp, rank)
        return whole.clone()

    def shard(self, mp, rank):
        """One rank's state dict."""
        shard = OrderedDict((name, self.cut(name, whole, mp, rank)) for name, whole in self.weights.items())
        if self.head == "tied":
            shard["final_linear.weight"] = shard["word_embeddings.weight"].detach()
        return shard

    def state(self, mp, rank):
        """All that one rank's file holds."""
        if self.key is None:
            return self.shard(mp, rank)
        state = {self.key: self.shard(mp, rank), "iteration": 100, "dp_world_size": 1, "mp_world_size": mp}
        if self.version:
            state["checkpoint_version"] = float(self.version)
        return state | self.extra

    def states(self, mp):
        return [self.state(mp, rank) for rank in range(mp)]

    def save(self, folder, mp, **how):
        """Saves a folder of shards and returns it. `how` goes to torch.save."""
        return save_files(folder, self.states(mp), **how)

    def save_tag(self, root, mp, tag="global_step100", tracker="latest"):
        """Saves root/tag/, points the tracker file at it, and returns the root."""
        self.save(Path(root) / tag, mp)
        (Path(root) / tracker).write_text(tag)
        return Path(root)

    def assert_shards(self, folder, mp, **how):
        """The folder holds exactly this model's `mp` shards. `how` goes to torch.load."""
        folder = Path(folder)
        assert sorted(path.name for path in folder.glob("mp_rank_*")) == [shard_name(rank) for rank in range(mp)]
        for rank in range(mp):
            assert_same(load(folder / shard_name(rank), **how), self.state(mp, rank), f"rank {rank} of {mp}")
