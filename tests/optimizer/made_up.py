"""Optimizer state for a Gpt, at any size. Sources and expected views are both cut from whole tensors."""

from collections import OrderedDict
from dataclasses import dataclass, field

import torch

from support.models import Gpt, noise, shard_name
from support.mounts import listing
from support.trees import assert_same, load

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass
class Training:
    model: Gpt = field(default_factory=lambda: Gpt(vocab=90, vocab_multiple=4))
    frozen: str | None = None  # parameters with this in their names have no state

    @property
    def options(self):
        return {"heads": self.model.heads, "vocab": self.model.vocab, "vocab_multiple": self.model.vocab_multiple}

    def groups(self):
        """Matrices, then vectors."""
        trained = {name: shape for name, shape in self.model.shapes() if not (self.frozen and self.frozen in name)}
        return [[name for name, shape in trained.items() if len(shape) == axes] for axes in (2, 1)]

    def tensor(self, slot, name, mp, rank):
        return self.model.cut(name, noise(f"{slot} {name}", *self.model.weights[name].shape), mp, rank)

    def adam(self, groups, tensor):
        """torch's dict, for groups of whatever `tensor(slot, member)` takes."""
        members = [member for group in groups for member in group]
        state = {
            index: {"step": torch.tensor(7.0)} | {slot: tensor(slot, member) for slot in MOMENTS}
            for index, member in enumerate(members)
        }
        options = [
            {"lr": 0.5, "weight_decay": 0.1 / (number + 1), "params": [members.index(member) for member in group]}
            for number, group in enumerate(groups)
        ]
        return {"state": state, "param_groups": options}

    def plain(self, mp, rank):
        return self.adam(self.groups(), lambda slot, name: self.tensor(slot, name, mp, rank))

    def masters(self, mp, rank):
        return [[torch.nn.Parameter(self.tensor("master", name, mp, rank)) for name in g] for g in self.groups()]

    def flat(self, slot, names, mp, rank):
        return torch.cat([self.tensor(slot, name, mp, rank).flatten() for name in names])

    def fused(self, mp, rank):
        inner = self.adam([[group] for group in self.groups()], lambda slot, names: self.flat(slot, names, mp, rank))
        masters = [self.flat("master", group, mp, rank) for group in self.groups()]
        return {"optimizer_state_dict": inner, "fp32_groups_flat": masters, "cur_scale": 256.0}

    def files(self, optimizer, mp):
        """{file name: contents}, with `optimizer(mp, rank)` in each."""
        return {shard_name(rank): self.model.state(mp, rank) | {"optimizer": optimizer(mp, rank)} for rank in range(mp)}

    def param_shapes(self, mp, rank):
        shard = self.model.shard(mp, rank)
        return [OrderedDict((name, shard[name].shape) for name in group) for group in self.groups()]

    def zero2(self, mp, rank, dp, place, elastic):
        def partition(slot, names):
            flat = self.flat(slot, names, mp, rank)
            size = 2 * -(-len(flat) // (2 * dp))
            part = flat[place * size : (place + 1) * size].clone()
            return part if elastic or slot == "master" else torch.cat([part, part.new_zeros(size - len(part))])

        inner = self.adam([[group] for group in self.groups()], partition)
        return {
            "base_optimizer_state": list(inner["state"].values()) if elastic else inner,
            "single_partition_of_fp32_groups": [partition("master", group) for group in self.groups()],
            "zero_stage": 2,
            "partition_count": dp if elastic else [dp, dp],
        }

    def zero3(self, mp, rank, dp, place):
        def pieces(slot, names):
            flats = (self.flat(slot, [name], mp, rank) for name in names)
            return torch.cat([torch.cat([x, x.new_zeros(-len(x) % dp)]).chunk(dp)[place] for x in flats])

        return {
            "optimizer_state_dict": self.adam([[group] for group in self.groups()], pieces),
            "fp32_flat_groups": [pieces("master", group) for group in self.groups()],
            "zero_stage": 3,
            "partition_count": dp,
        }

    def zero_files(self, mp, dp, stage=2, shapes="list", elastic=False, suffix="_optim_states.pt"):
        """`shapes` is where and how param_shapes is kept: "list", "dict", "beside the state" or "nowhere"."""
        files = {}
        for rank in range(mp):
            listed = self.param_shapes(mp, rank)
            merged = OrderedDict(item for group in listed for item in group.items())
            model = self.model.state(mp, rank) | {"optimizer": None, "dp_world_size": dp}
            model |= {"list": {"param_shapes": listed}, "dict": {"param_shapes": merged}}.get(shapes, {})
            if stage == 3:
                model["module"] = OrderedDict((name, t.new_empty(0)) for name, t in model["module"].items())
            for place in range(dp):
                where = (mp, rank, dp, place)
                saved = {"optimizer_state_dict": self.zero3(*where) if stage == 3 else self.zero2(*where, elastic)}
                saved |= {"param_shapes": merged} if shapes == "beside the state" else {}
                files[f"zero_pp_rank_{place}_mp_rank_{rank:02d}{suffix}"] = saved
                files[f"zero_pp_rank_{place}_{shard_name(rank)}" if stage == 3 else shard_name(rank)] = model
        return files


def save(folder, files):
    folder.mkdir(exist_ok=True)
    for name, state in files.items():
        torch.save(state, folder / name)
    return folder


def assert_files(mount, files):
    assert listing(mount) == sorted(files)
    for name, state in files.items():
        assert_same(load(mount / name), state, name)
