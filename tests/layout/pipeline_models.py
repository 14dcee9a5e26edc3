"""The files that Megatron-DeepSpeed and GPT-NeoX save, cut straight from a whole model."""

from argparse import Namespace
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

import torch
import yaml

from support.models import noise, piece, shard_name
from support.trees import assert_same, load

HIDDEN, HEADS, VOCAB, MULTIPLE = 24, 12, 50, 4
HEAD_SIZE = HIDDEN // HEADS


def layer_name(position, rank):
    return f"layer_{position:02d}-model_{rank:02d}-model_states.pt"


def padded(mp):
    return VOCAB + -VOCAB % (MULTIPLE * mp)


@dataclass
class Pipe:
    kind: str  # "bloom", "megatron-deepspeed" or "gpt-neox"
    blocks: int = 4
    kv_heads: int = HEADS
    qkv_blocks: bool = False  # each rank holds [Q][K][V]
    gated: bool = False
    tied: bool = True
    summed: bool = False  # gpt_j_residual

    @property
    def is_neox(self):
        return self.kind == "gpt-neox"

    @property
    def first_block(self):
        return 3 if self.kind == "bloom" else 2

    @property
    def norm(self):
        return self.first_block + self.blocks + (self.kind != "megatron-deepspeed")

    def block_shapes(self):
        attention = "attention" if self.is_neox else "self_attention"
        up, down = ("linear1", "linear2") if self.is_neox and self.gated else ("dense_h_to_4h", "dense_4h_to_h")
        modules = {
            "input_layernorm": (HIDDEN,),
            f"{attention}.query_key_value": (HIDDEN + 2 * self.kv_heads * HEAD_SIZE, HIDDEN),
            f"{attention}.dense": (HIDDEN, HIDDEN),
            "post_attention_layernorm": (HIDDEN,),
            f"mlp.{up}": ((4 if self.gated else 2) * HIDDEN, HIDDEN),
            f"mlp.{down}": (HIDDEN, 2 * HIDDEN),
        }
        shapes = {}
        for name, shape in modules.items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
            if self.is_neox and "query" in name:
                shapes["attention.rotary_emb.inv_freq"] = (HEAD_SIZE // 2,)
        return shapes

    def shapes(self):
        """By position, for the layers that have a file."""
        embedding = {"word_embeddings.weight": (VOCAB, HIDDEN)}
        if self.kind == "bloom":
            embedding |= {"word_embeddings.norm.weight": (HIDDEN,), "word_embeddings.norm.bias": (HIDDEN,)}
        layers = {0 if self.is_neox else 1: embedding}
        layers |= {self.first_block + i: self.block_shapes() for i in range(self.blocks)}
        layers[self.norm] = {("norm." if self.is_neox else "") + name: (HIDDEN,) for name in ("weight", "bias")}
        if not self.tied:
            layers[self.norm + 1] = {"final_linear.weight" if self.is_neox else "lm_head.weight": (VOCAB, HIDDEN)}
        return layers

    def is_summed(self, name):
        return self.summed and name.endswith(("dense.bias", "4h_to_h.bias", "linear2.bias"))

    def cut(self, name, whole, mp, rank):
        if "query_key_value" in name:
            q, k, v = whole.split([HIDDEN, *[self.kv_heads * HEAD_SIZE] * 2])
            if self.qkv_blocks:
                return torch.cat([piece(part, 0, mp, rank) for part in (q, k, v)])
            groups = torch.cat([part.unflatten(0, (self.kv_heads, -1)) for part in (q, k, v)], 1)
            return piece(groups, 0, mp, rank).flatten(0, 1)
        if whole.shape == (VOCAB, HIDDEN):
            return piece(torch.cat([whole, whole.new_zeros(padded(mp) - VOCAB, HIDDEN)]), 0, mp, rank)
        if "h_to_4h" in name or "linear1" in name:
            return piece(whole, 0, mp, rank, sections=2 if self.gated else 1)
        return piece(whole, 1, mp, rank) if whole.dim() == 2 else whole.clone()

    def tensor(self, position, name, shape, mp, rank, spread=False):
        """A rank's weights. A summed bias is `spread` over the ranks as a job leaves it, or all on the first."""
        whole = noise(f"{position}.{name}", *shape)
        if not self.is_summed(name):
            return self.cut(name, whole.half(), mp, rank)
        terms = [(8 * noise(f"{name} {position} {i}", *shape)).round().half() + 0 for i in range(mp if spread else 1)]
        if not spread and rank:
            return torch.zeros_like(terms[0])
        return terms[rank] if rank else (8 * whole).round().half() + 0 - sum(terms[1:])

    def layer(self, position, mp, rank, spread=False):
        shapes = self.shapes()[position]
        return OrderedDict((name, self.tensor(position, name, shapes[name], mp, rank, spread)) for name in shapes)

    def client_state(self, mp, pp):
        args = {"num_layers": self.blocks, "hidden_size": HIDDEN, "num_attention_heads": HEADS}
        args |= {"make_vocab_size_divisible_by": MULTIPLE, "padded_vocab_size": padded(mp)}
        if self.is_neox:
            return {"iteration": 7, "args": args | {"model_parallel_size": mp}}
        args |= {"tensor_model_parallel_size": mp, "pipeline_model_parallel_size": pp, "fp16": True}
        if self.kind == "bloom":
            args |= {"glu_activation": "swiglu" if self.gated else None, "pp_partition_method": None}
        else:
            args |= {"swiglu": self.gated, "num_key_value_heads": self.kv_heads, "ds_pipeline_enabled": True}
            args |= {"untie_embeddings_and_output_weights": not self.tied}
            args |= {"ds_sequence_parallel_fpdt": False} if self.qkv_blocks else {}
        info = "checkpoint_info" if self.kind == "bloom" else "universal_checkpoint_info"
        sizes = {"padded_vocab_size": padded(mp), "original_vocab_size": VOCAB}
        return {"iteration": 7, "args": Namespace(**args), "checkpoint_version": 3.0, info: sizes}

    def engine_state(self, mp, pp):
        return {"module": None, "optimizer": None, "dp_world_size": 1, "mp_world_size": mp * pp} | self.client_state(
            mp, pp
        )

    def sequential_state(self, mp, rank, spread=False):
        """A rank's file of GPT-NeoX with no pipeline."""
        layers = {position: self.layer(position, mp, rank, spread) for position in self.shapes()}
        weights = OrderedDict((f"sequential.{at}.{key}", layers[at][key]) for at in layers for key in layers[at])
        return self.engine_state(mp, 1) | {"module": weights}

    def nested_state(self, mp, rank):
        """The same of Megatron-DeepSpeed, with the embedding and the first block."""
        encoder = OrderedDict((f"layers.0.{key}", value) for key, value in self.layer(2, mp, rank).items())
        table = {"word_embeddings": {"weight": self.layer(1, mp, rank)["word_embeddings.weight"]}}
        return self.engine_state(mp, 1) | {"module": {"language_model": {"embedding": table, "encoder": encoder}}}

    def config(self, mp, pp):
        config = {"pipe-parallel-size": pp, "model-parallel-size": mp, "num-layers": self.blocks}
        config |= {"optimizer": {"type": "Adam"}, "no-weight-tying": not self.tied}
        config |= {"gpt-j-residual": True} if self.summed else {}
        return config | ({"num_kv_heads": self.kv_heads} if self.kv_heads != HEADS else {})

    def save_config(self, folder, mp, pp):
        if self.is_neox:
            (folder / "configs").mkdir()
            (folder / "configs/model.yml").write_text(yaml.safe_dump(self.config(mp, pp), default_flow_style=True))

    def save(self, folder, mp, pp):
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        for position in self.shapes():
            for rank in range(mp):
                torch.save(self.layer(position, mp, rank, spread=True), folder / layer_name(position, rank))
        for rank in range(mp * pp):
            torch.save(self.engine_state(mp, pp), folder / shard_name(rank))
        self.save_config(folder, mp, pp)
        return folder

    def assert_view(self, folder, mp, pp):
        files = {layer_name(at, rank): self.layer(at, mp, rank) for at in self.shapes() for rank in range(mp)}
        files |= {shard_name(rank): self.engine_state(mp, pp) for rank in range(mp * pp)}
        folder = Path(folder)
        assert {path.name for path in folder.iterdir()} - {"configs"} == set(files)
        for name, state in files.items():
            assert_same(load(folder / name), state, name)
        if self.is_neox:
            assert yaml.safe_load((folder / "configs/model.yml").read_text()) == self.config(mp, pp)
