"""Large checkpoints whose files have no data: torch.save skips it, and memory that is never touched costs nothing."""

from argparse import Namespace
from collections.abc import Iterable
from math import prod
from pathlib import Path

import torch

from support.models import Gpt, shard_name

Files = Iterable[tuple[str, object]]
Shapes = dict[str, tuple[int, ...]]

# GPT-3, as the fork of Megatron-DeepSpeed that trained BLOOM would save it.
BLOCKS, HIDDEN, HEADS, VOCAB = 96, 12288, 96, 51200
MP, PP, DP = 8, 12, 16
EMBEDDING, FIRST_BLOCK, NORM = 1, 3, BLOCKS + 4  # positions in the list of layers


def save(folder: Path, files: Files) -> None:
    for name, state in files:
        with torch.serialization.skip_data():
            torch.save(state, folder / name)


def tensor_parallel_run() -> Files:
    """6.7 billion parameters at mp=4."""
    model = Gpt(layers=32, hidden=4096, heads=32, vocab=51200, positions=2048)
    model.weights = {name: torch.empty(shape, dtype=model.dtype, device="meta") for name, shape in model.shapes()}
    for rank, state in enumerate(model.states(4)):
        state["module"] = {name: torch.empty_like(tensor, device="cpu") for name, tensor in state["module"].items()}
        yield shard_name(rank), state


def layer_shapes(position: int) -> Shapes:
    """On one tensor-parallel rank."""
    if position == EMBEDDING:
        return {"word_embeddings.weight": (VOCAB // MP, HIDDEN)}
    if position == NORM:
        return {"weight": (HIDDEN,), "bias": (HIDDEN,)}
    weights: Shapes = {
        "input_layernorm": (HIDDEN,),
        "self_attention.query_key_value": (3 * HIDDEN // MP, HIDDEN),
        "self_attention.dense": (HIDDEN, HIDDEN // MP),
        "post_attention_layernorm": (HIDDEN,),
        "mlp.dense_h_to_4h": (4 * HIDDEN // MP, HIDDEN),
        "mlp.dense_4h_to_h": (HIDDEN, 4 * HIDDEN // MP),
    }
    return {
        f"{name}.{kind}": shape if kind == "weight" else shape[:1]
        for name, shape in weights.items()
        for kind in ("weight", "bias")
    }


def stage_groups(stage: int) -> list[Shapes]:
    """The optimizer's groups: two halves of the matrices, then the vectors."""
    first = FIRST_BLOCK + stage * BLOCKS // PP
    positions = [*range(first, first + BLOCKS // PP), *([NORM] if stage == PP - 1 else [])]
    layers = {"tied_modules.embed": EMBEDDING} if stage in (0, PP - 1) else {}
    layers |= {str(position): position for position in positions}
    shapes = [(f"{prefix}.{key}", shape) for prefix, at in layers.items() for key, shape in layer_shapes(at).items()]
    matrices = [entry for entry in shapes if len(entry[1]) == 2]
    half = len(matrices) // 2
    return [dict(matrices[:half]), dict(matrices[half:]), dict(entry for entry in shapes if len(entry[1]) == 1)]


def engine_state(groups: list[Shapes]) -> object:
    args = Namespace(
        num_layers=BLOCKS,
        hidden_size=HIDDEN,
        num_attention_heads=HEADS,
        make_vocab_size_divisible_by=128,
        padded_vocab_size=VOCAB,
        tensor_model_parallel_size=MP,
        pipeline_model_parallel_size=PP,
        fp16=True,
    )
    return {
        "module": None,
        "optimizer": None,
        "param_shapes": [{name: torch.Size(shape) for name, shape in group.items()} for group in groups],
        "dp_world_size": DP,
        "mp_world_size": MP * PP,
        "args": args,
        "checkpoint_version": 3.0,
        "checkpoint_info": {"padded_vocab_size": VOCAB, "original_vocab_size": 50257},
    }


def zero_state(groups: list[Shapes]) -> object:
    sizes = [sum(map(prod, group.values())) // DP for group in groups]
    adam = {
        "state": {
            index: {"step": 7, "exp_avg": torch.empty(size), "exp_avg_sq": torch.empty(size)}
            for index, size in enumerate(sizes)
        },
        "param_groups": [{"weight_decay": decay, "params": [index]} for index, decay in enumerate([0.1, 0.1, 0.0])],
    }
    zero = {
        "base_optimizer_state": adam,
        "single_partition_of_fp32_groups": [torch.empty(size) for size in sizes],
        "zero_stage": 1,
        "partition_count": [DP] * len(sizes),
    }
    return {"optimizer_state_dict": zero}


def pipeline_run() -> Files:
    """175 billion parameters with ZeRO-1 state."""
    for position in [EMBEDDING, *range(FIRST_BLOCK, FIRST_BLOCK + BLOCKS), NORM]:
        layer = {name: torch.empty(shape, dtype=torch.float16) for name, shape in layer_shapes(position).items()}
        yield from ((f"layer_{position:02d}-model_{rank:02d}-model_states.pt", layer) for rank in range(MP))
    for number in range(MP * PP):
        groups = stage_groups(number // MP)
        yield shard_name(number), engine_state(groups)
        state = zero_state(groups)
        yield from ((f"zero_pp_rank_{rank}_mp_rank_{number:02d}_optim_states.pt", state) for rank in range(DP))
