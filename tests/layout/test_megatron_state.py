"""The optimizers of Megatron-LM's versions that cannot run here, built after their source around Apex's Adam."""

from dataclasses import dataclass

import pytest
import torch

from layout.megatron_models import Job, Megatron, shard_path, state_of
from support.models import noise
from support.trees import assert_same, load

KINDS = ("param", "exp_avg", "exp_avg_sq")
WIDE = {"hidden": 64, "heads": 2, "groups": 2, "inner": 128, "multiple": 64, "biased": False}  # nothing is padded


def leaves(tree, prefix=""):
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.")
        elif torch.is_tensor(value):
            yield prefix + key, value


@dataclass
class Training:
    model: Megatron
    version: int  # of Megatron Core: 5 for 0.5
    spares_embeddings: bool = False  # from weight decay
    decoupled: bool = False

    def tensors(self, job, place, kind):
        """By name, in the order of parameters()."""
        return dict(leaves(self.model.chunk(job, *place, state_of(kind))))

    def groups(self, job, place):
        """The names in each group, by (wd_mult, is_decoupled_lr)."""
        groups = {}
        for name, tensor in self.tensors(job, place, "param").items():
            decays = tensor.dim() > 1 and not (self.spares_embeddings and "embedding" in name)
            is_apart = self.decoupled and ("word_embeddings" in name or "output_layer" in name)
            groups.setdefault((float(decays), is_apart), []).append(name)
        if self.version >= 14:
            groups |= {key: [] for key in [(1.0, False), (0.0, False)] if key not in groups}
        return groups if 6 <= self.version < 16 else dict(sorted(groups.items(), reverse=True))

    def options(self, key):
        options = {"wd_mult": key[0]} | ({"is_decoupled_lr": key[1]} if self.version >= 6 else {})
        return options | ({"default_config": True} if self.version >= 16 else {})

    def optimizer(self, job, place):
        masters, averages = (self.tensors(job, place, kind) for kind in KINDS[:2])
        groups = self.groups(job, place)
        inner = {"state": {}, "param_groups": []}
        for key, names in groups.items():
            numbers = list(range(len(inner["state"]), len(inner["state"]) + len(names)))
            inner["state"] |= {number: {"exp_avg": averages[name]} for number, name in zip(numbers, names)}
            inner["param_groups"].append(self.options(key) | {"params": numbers} | ({"step": 100} if names else {}))
        masters = [[masters[name] for name in names] for names in groups.values()]
        return {"optimizer": inner, "grad_scaler": {"scale": torch.tensor([4.0])}, "fp32_from_fp16_params": masters}

    def edit(self, state, job, place):
        state["optimizer"] = self.optimizer(job, place)

    def save(self, root, job):
        return self.model.save(root, job, lambda state, place: self.edit(state, job, place))

    def assert_shard(self, path, job, place):
        assert_same(load(path)["optimizer"], self.optimizer(job, place), str(place))

    def assert_views(self, ckptfs, root, *jobs):
        for job in jobs:
            with ckptfs.mount(root, **job.options()) as mount:
                for place in job.places():
                    self.assert_shard(shard_path(mount, job, *place), job, place)


class Distributed(Training):
    def optimizer(self, job, place):
        return {"optimizer": {"param_groups": [self.options(key) for key in self.groups(job, place)]}}

    def buffers(self, job, place):
        flat = {
            kind: torch.cat([tensor.flatten() for tensor in reversed(self.tensors(job, place, kind).values())])
            for kind in KINDS
        }
        buffer = flat | {"numel_unpadded": len(flat["param"])}
        return {"buckets_coalesced": True, 0: {(torch.bfloat16, torch.float32): buffer}}

    def save(self, root, job):
        super().save(root, job)
        for place in job.places():
            torch.save(self.buffers(job, place), shard_path(root, job, *place).with_name("distrib_optim.pt"))
        return root

    def assert_shard(self, path, job, place):
        super().assert_shard(path, job, place)
        assert_same(load(path.with_name("distrib_optim.pt")), self.buffers(job, place), str(place))


@pytest.mark.parametrize("names", ["local", "legacy"])
@pytest.mark.parametrize("version", [5, 12], ids=["fixed order", "order of appearance"])
def test_groups_are_listed_as_the_job_would(ckptfs, tmp_path, names, version):
    training = Training(Megatron(names, gated=True), version)
    source = training.save(tmp_path, Job(mp=2, pp=2))
    training.assert_views(ckptfs, source, Job(), Job(mp=3, pp=2), Job(mp=4, pp=3))


@pytest.mark.parametrize(("kind", "version"), [(Training, 15), (Training, 16), (Distributed, 13)])
def test_a_stage_without_layers_has_no_step_count_or_no_group_for_vectors(ckptfs, tmp_path, kind, version):
    training = kind(Megatron(layers=2, **WIDE), version)
    source = training.save(tmp_path, Job(pp=2, stages=(0, 0, 2)))
    training.assert_views(ckptfs, source, Job(), Job(mp=2, pp=2, stages=(0, 0, 2)), Job(pp=2, stages=(0, 1, 2)))


def test_such_a_stage_is_not_made_where_versions_differ_about_it(ckptfs, tmp_path):
    source = Training(Megatron(layers=2), 15).save(tmp_path, Job())
    ckptfs.refuses(source, "stage 0 would have no", "optimizer=drop", stages="0:0:2")


def test_embeddings_without_weight_decay_put_that_group_first(ckptfs, tmp_path):
    untied, tied = (Training(Megatron(layers=2, tied=tied), 15, spares_embeddings=True) for tied in (False, True))
    untied.assert_views(ckptfs, untied.save(tmp_path / "untied", Job(mp=2)), Job(), Job(mp=3, pp=2))
    source = tied.save(tmp_path / "tied", Job(pp=2))
    tied.assert_views(ckptfs, source, Job(), Job(mp=3, pp=2))
    ckptfs.refuses(source, "the embedding has no weight decay", "optimizer=drop", stages="0:2:2")


def test_a_tied_head_keeps_its_place_among_further_groups(ckptfs, tmp_path):
    training = Training(Megatron(layers=2), 12, decoupled=True)
    training.assert_views(ckptfs, training.save(tmp_path, Job(pp=2)), Job(mp=2, pp=2))


class Bert(Distributed):
    """It makes its tied head before lm_head, and saves it after."""

    def tensors(self, job, place, kind):
        tensors = super().tensors(job, place, kind)
        return tensors | ({"lm_head.dense.weight": noise(kind, 64, 64)} if place[1] == job.pp - 1 else {})

    def edit(self, state, job, place):
        super().edit(state, job, place)
        if place[1] == job.pp - 1:
            head = state["model"].pop("word_embeddings_for_head")
            state["model"] |= {"lm_head": {"dense.weight": noise("dense", 64, 64)}, "word_embeddings_for_head": head}


def test_state_is_in_the_order_of_the_parameters_not_of_the_state_dict(ckptfs, tmp_path):
    training = Bert(Megatron("legacy", layers=2, **WIDE), 9)
    training.assert_views(ckptfs, training.save(tmp_path, Job(pp=2)), Job(), Job(mp=2, pp=2))


def test_a_summed_tensor_s_moments_are_not_summed(ckptfs, tmp_path):
    training = Distributed(Megatron(layers=1, **WIDE), 12)
    rules = tmp_path / "rules.json"
    rules.write_text('{"tensors": [{"match": "*final_layernorm.bias", "copies": "sum"}]}')
    mount = ckptfs.mount(training.save(tmp_path / "source", Job(mp=2)), mp=1, rules=rules)
    (buffer,) = load(shard_path(mount, Job()).with_name("distrib_optim.pt"))[0].values()
    for kind, terms in zip(KINDS, [2, 1, 1]):
        assert_same(buffer[kind][:64], terms * state_of(kind)("final norm bias", 64))
