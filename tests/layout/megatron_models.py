"""A tiny whole model, and the files that a Megatron-LM job would have saved for it at any sizes.

Nothing here uses ckptfs or its rules. Each rank's state dict is built module by module, as the job builds it.
"""

import io
import itertools
from argparse import Namespace
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path

import torch

from support.models import noise, piece, qkv_piece
from support.trees import assert_same, load

TAG = "iter_0000100"


@dataclass
class Job:
    mp: int = 1
    pp: int = 1
    vpp: int = 1
    ep: int = 1
    stages: tuple | None = None  # as stages=; None for the even split
    args: dict = field(default_factory=dict)  # those that ask for an uneven split

    def places(self):
        return itertools.product(range(self.mp), range(self.pp), range(self.ep))

    def folder(self, rank, stage, expert_rank):
        return f"mp_rank_{rank:02d}" + f"_{stage:03d}" * (self.pp > 1) + f"_{expert_rank:03d}" * (self.ep > 1)

    def layers(self, count, chunk):
        bounds = self.stages or range(0, count + 1, count // (self.pp * self.vpp))
        return range(bounds[chunk], bounds[chunk + 1])

    def options(self):
        sizes = {"mp": self.mp, "pp": self.pp, "vpp": self.vpp, "ep": self.ep}
        return sizes | ({"stages": ":".join(map(str, self.stages))} if self.stages else {})

    def __str__(self):
        return "-".join(f"{key}{value}" for key, value in self.options().items() if value != 1 or key == "mp")


@dataclass
class Megatron:
    names: str = "local"  # or "te" or "legacy"
    layers: int = 6
    hidden: int = 24
    heads: int = 12
    groups: int = 12
    inner: int = 48
    vocab: int = 50
    multiple: int = 4
    gated: bool = False
    biased: bool = True
    tied: bool = True
    experts: int = 0
    version: float = 3.0
    dtype: torch.dtype = torch.bfloat16
    args: dict = field(default_factory=dict)

    def padded(self, mp):
        return self.vocab + -self.vocab % (self.multiple * mp)

    def whole(self, label, *shape):
        return noise(label, *shape, dtype=self.dtype)

    # Each of the following yields (key, tensor). `whole` makes a whole tensor from a label and a shape.

    def table(self, whole, label, mp, rank):
        rows = whole(label, self.vocab, self.hidden)
        return piece(torch.cat([rows, rows.new_zeros(self.padded(mp) - self.vocab, self.hidden)]), 0, mp, rank)

    def norm(self, whole, label, prefix):
        for kind in ("weight", "bias"):
            yield prefix + kind, whole(f"{label} {kind}", self.hidden)

    def extra_state(self, label, module):
        if self.names == "local":
            yield f"{module}._extra_state", None
        elif self.names == "te":  # in the forms of its versions 1 and 2
            state = label.encode()
            yield f"{module}._extra_state", io.BytesIO(state) if "fc" in module else torch.tensor(list(state)).byte()

    def linear(self, whole, label, shape, axis, mp, rank, sections=1):
        yield "weight", piece(whole(f"{label} weight", *shape), axis, mp, rank, sections)
        bias = whole(f"{label} bias", shape[0])
        if self.biased:
            yield "bias", bias if axis else piece(bias, 0, mp, rank, sections)

    def qkv(self, whole, label, mp, rank):
        rows = (self.heads + 2 * self.groups) * self.hidden // self.heads
        for kind, shape in (("weight", (rows, self.hidden)), ("bias", (rows,)))[: 1 + self.biased]:
            values = whole(f"{label} qkv {kind}", *shape)
            if self.groups == self.heads:
                yield kind, qkv_piece(values, self.heads, int(self.version), mp, rank)
            else:
                q, k, v = values.split([self.hidden, (rows - self.hidden) // 2, (rows - self.hidden) // 2])
                by_group = torch.cat([part.unflatten(0, (self.groups, -1)) for part in (q, k, v)], 1)
                yield kind, piece(by_group.flatten(0, 1), 0, mp, rank)

    def module(self, label, name, entries):
        for kind, tensor in entries:
            yield f"{name}.{kind}", tensor
        yield from self.extra_state(f"{label} {name}", name)

    def mlp_halves(self, whole, label, mp, rank):
        up = self.linear(whole, f"{label} up", (self.inner << self.gated, self.hidden), 0, mp, rank, 1 + self.gated)
        return up, self.linear(whole, f"{label} down", (self.hidden, self.inner), 1, mp, rank)

    def mlp(self, whole, label, prefix, mp, rank):
        names = ("dense_h_to_4h", "dense_4h_to_h") if self.names == "legacy" else ("linear_fc1", "linear_fc2")
        for name, entries in zip(names, self.mlp_halves(whole, label, mp, rank)):
            for key, value in self.module(label, name, entries):
                yield prefix + key, value

    def mixture(self, whole, label, job, rank, expert_rank):
        yield "mlp.router.weight", whole(f"{label} router", self.experts, self.hidden)
        count = self.experts // job.ep
        mine = [f"{label} expert {expert_rank * count + local}" for local in range(count)]
        if self.names != "te":
            prefix = "mlp.local_experts" if self.names == "legacy" else "mlp.experts.local_experts"
            for local, expert in enumerate(mine):
                yield from self.mlp(whole, expert, f"{prefix}.{local}.", job.mp, rank)
            return
        for half, name in enumerate(("mlp.experts.linear_fc1", "mlp.experts.linear_fc2")):
            for local, expert in enumerate(mine):
                for kind, tensor in self.mlp_halves(whole, expert, job.mp, rank)[half]:
                    yield f"{name}.{kind}{local}", tensor
            yield from self.extra_state(label, name)

    def layer(self, whole, label, job, rank, expert_rank):
        first_norm, qkv, projection, second_norm = {
            "local": ("input_layernorm.", "linear_qkv", "linear_proj", "pre_mlp_layernorm."),
            "te": (
                "self_attention.linear_qkv.layer_norm_",
                "linear_qkv",
                "linear_proj",
                "pre_mlp_layernorm." if self.experts else "mlp.linear_fc1.layer_norm_",
            ),
            "legacy": ("input_norm.", "query_key_value", "dense", "post_attention_norm."),
        }[self.names]
        out = self.linear(whole, f"{label} out", (self.hidden, self.hidden), 1, job.mp, rank)
        yield from self.norm(whole, f"{label} first norm", first_norm)
        yield from self.module(label, f"self_attention.{projection}", out)
        yield from self.module(label, f"self_attention.{qkv}", self.qkv(whole, label, job.mp, rank))
        yield from self.norm(whole, f"{label} second norm", second_norm)
        if self.experts:
            yield from self.mixture(whole, label, job, rank, expert_rank)
        else:
            yield from self.mlp(whole, label, "mlp.", job.mp, rank)

    def chunk(self, job, rank, chunk, expert_rank, whole=None):
        """The state dict of one of a stage's chunks."""
        whole = whole or self.whole
        legacy = self.names == "legacy"
        is_first, is_last = chunk == 0, chunk == job.pp * job.vpp - 1
        embedding, block, head = OrderedDict(), OrderedDict(), None
        if is_first:
            embedding["word_embeddings"] = OrderedDict(weight=self.table(whole, "words", job.mp, rank))
            embedding["position_embeddings"] = OrderedDict(weight=whole("positions", 8, self.hidden))
        for local, layer in enumerate(job.layers(self.layers, chunk)):
            for key, value in self.layer(whole, f"layer {layer}", job, rank, expert_rank):
                block[f"layers.{local}.{key}"] = value
        if is_last:
            block.update(self.norm(whole, "final norm", "final_norm." if legacy else "final_layernorm."))
            if job.pp > 1 or not self.tied:
                head = OrderedDict(weight=self.table(whole, "words" if self.tied else "head", job.mp, rank))

        if legacy:
            inner = ({"embedding": dict(embedding)} if is_first else {}) | {"encoder": block}
            inner |= {"output_layer": head} if head and not self.tied else {}
            return {"language_model": inner} | ({"word_embeddings_for_head": head} if head and self.tied else {})
        flat = OrderedDict((f"embedding.{name}.weight", table["weight"]) for name, table in embedding.items())
        flat.update((f"decoder.{key}", value) for key, value in block.items())
        flat.update({"output_layer.weight": head["weight"]} if head else {})
        flat.update({"output_layer._extra_state": None} if is_last else {})
        return flat

    def arguments(self, job):
        interleaved = job.vpp > 1
        arguments = {
            "num_layers": self.layers,
            "hidden_size": self.hidden,
            "num_attention_heads": self.heads,
            "group_query_attention": self.groups != self.heads,
            "num_query_groups": self.groups if self.groups != self.heads else 1,
            "swiglu": self.gated,
            "num_experts": self.experts or None,
            "untie_embeddings_and_output_weights": not self.tied,
            "vocab_size": self.vocab,
            "make_vocab_size_divisible_by": self.multiple,
            "padded_vocab_size": self.padded(job.mp),
            "tensor_model_parallel_size": job.mp,
            "expert_tensor_parallel_size": job.mp,
            "pipeline_model_parallel_size": job.pp,
            "transformer_pipeline_model_parallel_size": job.pp,
            "expert_model_parallel_size": job.ep,
            "virtual_pipeline_model_parallel_size": job.vpp if interleaved else None,
            "num_layers_per_virtual_pipeline_stage": (
                len(job.layers(self.layers, 0)) if interleaved and not job.stages else None
            ),
            "num_virtual_stages_per_pipeline_rank": None,
            "decoder_first_pipeline_num_layers": None,
            "decoder_last_pipeline_num_layers": None,
            "pipeline_model_parallel_layout": None,
            "account_for_embedding_in_pipeline_split": False,
            "params_dtype": self.dtype,
        }
        return Namespace(**arguments | job.args | self.args)

    def state(self, job, rank, stage, expert_rank):
        state = {"args": self.arguments(job), "checkpoint_version": self.version, "iteration": 100}
        for turn in range(job.vpp):
            key = f"model{turn}" if job.vpp > 1 else "model"
            state[key] = self.chunk(job, rank, turn * job.pp + stage, expert_rank)
        return state | {"num_floating_point_operations_so_far": 1e9}

    def save(self, root, job, edit=None):
        """Saves a tag and its tracker, and returns the root. `edit(state, place)` may change each file."""
        for place in job.places():
            state = self.state(job, *place)
            if edit:
                edit(state, place)
            path = shard_path(root, job, *place)
            path.parent.mkdir(parents=True)
            torch.save(state, path)
        (Path(root) / "latest_checkpointed_iteration.txt").write_text("100")
        return Path(root)

    def assert_view(self, root, job):
        """The tag holds exactly this model's files for the job."""
        assert sorted(path.name for path in (root / TAG).iterdir()) == sorted(job.folder(*at) for at in job.places())
        for place in job.places():
            path = shard_path(root, job, *place)
            assert list(path.parent.iterdir()) == [path]
            assert_same(load(path), self.state(job, *place), job.folder(*place))


def state_of(kind):
    """A `whole` for Megatron.chunk() that makes one kind of optimizer state instead of weights."""
    return lambda label, *shape: noise(f"{kind} of {label}", *shape)


def shard_path(root, job, rank=0, stage=0, expert_rank=0):
    return Path(root) / TAG / job.folder(rank, stage, expert_rank) / "model_optim_rng.pt"
