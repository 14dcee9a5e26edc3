"""Reads the training job's checkpoints into named tensors, and cuts those, without ckptfs."""

import torch

from jobs import job
from support.models import piece, shard_name
from support.trees import load

MOMENTS = ("exp_avg", "exp_avg_sq")


def flat_slots(inner, masters, index):
    return {"master": masters[index]} | {key: inner["state"][index][key] for key in MOMENTS}


def without_zero(model):
    saved = model["optimizer"]
    inner = saved.get("optimizer_state_dict", saved)
    shapes = {name: tensor.shape for name, tensor in model["module"].items()}
    groups = [{name: shape for name, shape in shapes.items() if len(shape) == axes} for axes in (2, 1)]
    if "fp32_groups_flat" in saved:
        return from_partitions(groups, [(inner, saved["fp32_groups_flat"])])
    names = [name for group in groups for name in group]
    masters = [master for group in saved.get("fp32_groups", []) for master in group]
    state = {(name, key): inner["state"][index][key] for index, name in enumerate(names) for key in MOMENTS}
    return state | {(name, "master"): master for name, master in zip(names, masters)}


def from_partitions(groups, ranks):
    state = {}
    for index, shapes in enumerate(groups):
        for key in ("master", *MOMENTS):
            flat = torch.cat([flat_slots(*rank, index)[key] for rank in ranks])
            for name, shape in shapes.items():
                state[name, key], flat = flat[: shape.numel()].view(shape), flat[shape.numel() :]
            assert not flat.any()
    return state


def from_pieces(groups, ranks):
    state = {}
    for index, shapes in enumerate(groups):
        for key in ("master", *MOMENTS):
            table = torch.stack([flat_slots(*rank, index)[key] for rank in ranks])
            widths = [-(-shape.numel() // len(ranks)) for shape in shapes.values()]
            for (name, shape), columns in zip(shapes.items(), table.split(widths, dim=1)):
                state[name, key] = columns.flatten()[: shape.numel()].view(shape)
    return state


def rank_state(tag, rank):
    """One tensor-parallel rank's state, as {(parameter, "master" or a moment): tensor}."""
    paths = sorted(tag.glob(f"*zero_pp_rank_*_mp_rank_{rank:02d}_optim_states.pt"))
    saved = [load(path)["optimizer_state_dict"] for path in paths]
    if saved and "fp32_flat_groups" in saved[0]:
        shapes = load(tag / f"zero_pp_rank_0_{shard_name(rank)}")["param_shapes"]
        return from_pieces(shapes, [(one["optimizer_state_dict"], one["fp32_flat_groups"]) for one in saved])
    model = load(tag / shard_name(rank))
    if not saved:
        return without_zero(model)
    ranks = [(one["base_optimizer_state"], one["single_partition_of_fp32_groups"]) for one in saved]
    return from_partitions(model["param_shapes"], ranks)


def axis_of(name):
    if any(word in name for word in ("word_embeddings", "query_key_value", "dense_h_to_4h")):
        return 0
    return 1 if name.endswith(("dense.weight", "dense_4h_to_h.weight")) else None


def recut(name, pieces, tp, rank):
    axis = axis_of(name)
    if axis is None:
        return pieces[0]
    whole = torch.cat(pieces, axis)
    if "word_embeddings" in name:
        rows = job.VOCAB + -job.VOCAB % (job.VOCAB_MULTIPLE * tp)
        whole = torch.cat([whole, whole.new_zeros(rows, job.HIDDEN)])[:rows]
    return piece(whole, axis, tp, rank)


def expected_state(tag, saved_tp, tp, rank):
    """What rank_state() should find in a view of the tag."""
    saved = [rank_state(tag, source) for source in range(saved_tp)]
    return {key: recut(key[0], [state[key] for state in saved], tp, rank) for key in saved[0]}
