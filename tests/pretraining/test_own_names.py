"""mp=N under transformers' names, judged by its own forward pass with each module computed from the shards."""

import copy
import re

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from pretraining.models import HALF_ROPE, LLAMA, ROPE, SETTINGS, SIZES, assert_logits, build
from support.megatron_lm import TOKENS
from support.models import shard_name
from support.trees import load

GEMMA = {key: value for key, value in LLAMA.items() if key != "rope_parameters"} | {"head_dim": 12, "sliding_window": 5}
FALCON = SIZES | {"rope_parameters": ROPE, "new_decoder_architecture": True, "num_kv_heads": 2}

# Those that Megatron Core cannot express, with the words of the refusal.
OTHERS = {
    "gemma2": (GEMMA, "normalizes the outputs"),
    "gemma3_text": (GEMMA, "normalizes the outputs"),
    "glm4": (LLAMA | HALF_ROPE | {"head_dim": 12}, "normalizes the outputs"),
    "olmo2": (LLAMA, "normalizes"),
    "olmoe": (LLAMA | {"num_experts": 4, "num_experts_per_tok": 2}, "over all their heads"),
    "granite": (LLAMA | {"residual_multiplier": 0.3}, "residual_multiplier"),
    "falcon": (FALCON, "parallel_residual"),
    "opt": (SIZES | {"ffn_dim": 96}, "activation=relu"),
}
ALL = {kind: SETTINGS[kind] for kind in ("phi3", "qwen2_moe", "deepseek_v3", "gpt_oss")} | {
    kind: settings for kind, (settings, _) in OTHERS.items()
}


def saved(folder, kind):
    """With stacked experts, as the modules have them."""
    model = build(kind, ALL[kind])
    model.save_pretrained(folder)
    save_file({name: tensor.clone() for name, tensor in model.state_dict().items()}, folder / "model.safetensors")
    return model


class Summed(nn.Module):
    """As in tensor parallelism: each rank runs a narrower block on the whole input, and the outputs are added."""

    def __init__(self, ranks):
        super().__init__()
        self.ranks = nn.ModuleList(ranks)

    def forward(self, *inputs, **more):
        first, *rest = (rank(*inputs, **more) for rank in self.ranks)
        if isinstance(first, tuple):
            return first[0] + sum(output[0] for output in rest), *first[1:]
        return first + sum(rest)


class Gathered(nn.Module):
    """One rank's part of a norm over all heads, which needs the other ranks' heads too."""

    def __init__(self, norm, projections, rank):
        super().__init__()
        self.norm, self.projections, self.rank = norm, projections, rank
        projections[rank].register_forward_pre_hook(lambda _, inputs: setattr(self, "inputs", inputs))

    def forward(self, _):
        whole = torch.cat([projection.forward(*self.inputs) for projection in self.projections], -1)
        return self.norm(whole).chunk(len(self.projections), -1)[self.rank]


def narrow_copy(block, prefix, shard, rank):
    """The block with one rank's tensors. A bias that is added after the sum counts on the first rank alone."""
    block = copy.deepcopy(block)
    for name, old in [*block.named_parameters(), *block.named_buffers()]:
        module, _, leaf = name.rpartition(".")
        new = shard[prefix + name]
        is_added_once = re.search(r"(o_proj|out_proj|down_proj|dense|4h_to_h)[._]bias", name)
        setattr(block.get_submodule(module), leaf, type(old)(new * (not rank) if is_added_once else new))
    for module in block.modules():
        for size in "num_heads", "num_kv_heads", "num_key_value_heads", "split_size", "intermediate_size":
            if size in vars(module):
                setattr(module, size, getattr(module, size) // 2)
    if hasattr(block, "qkv_proj"):
        block.config.num_attention_heads //= 2
    return block


@pytest.mark.parametrize("kind", ALL)
@torch.no_grad()
def test_two_ranks_compute_the_same(ckptfs, tmp_path, kind):
    model = saved(tmp_path, kind)
    model.set_attn_implementation("eager")
    want = model(TOKENS, use_cache=False).logits
    view = ckptfs.mount(tmp_path, mp=2, strict="on")
    shards = [load(view / shard_name(rank))["module"] for rank in range(2)]
    model.load_state_dict({name: torch.zeros_like(tensor) for name, tensor in model.state_dict().items()})

    blocks = [name for name, _ in model.named_modules() if re.search(r"\d\.(self_attn|self_attention|mlp)$", name)]
    for name, tensor in model.state_dict().items():
        if not name.startswith(tuple(f"{block}." for block in blocks)):
            pieces = [shard[name] for shard in shards]
            axes = [axis for axis in range(tensor.dim()) if pieces[0].shape[axis] != tensor.shape[axis]]
            tensor.copy_(torch.cat(pieces, *axes) if axes else pieces[1])
    for name in blocks:
        ranks = [narrow_copy(model.get_submodule(name), f"{name}.", shards[rank], rank) for rank in range(2)]
        for part in "qk" if kind.startswith("olmo") and "attn" in name else "":
            for rank, block in enumerate(ranks):
                projections = [getattr(other, f"{part}_proj") for other in ranks]
                setattr(block, f"{part}_norm", Gathered(getattr(block, f"{part}_norm"), projections, rank))
        model.set_submodule(name, Summed(ranks))
    assert_logits(model(TOKENS, use_cache=False).logits, want)


@pytest.mark.parametrize("kind", OTHERS)
def test_megatron_is_refused_with_the_reason(ckptfs, tmp_path, kind):
    saved(tmp_path, kind)
    ckptfs.refuses(tmp_path, OTHERS[kind][1], **{"as": "megatron"})
    assert (ckptfs.mount(tmp_path, strict="on", **{"as": "hf"}) / "config.json").exists()
