"""DeepSpeed's MoE layers, in a model that no rules describe."""

import json
import shutil

import pytest
import torch

from jobs import moe_job
from support.finetune import assert_same_losses, published, train
from support.mounts import listing
from support.trees import assert_same, load

TAG = "global_step3"
SECOND = "expp_rank_1_mp_rank_00_optim_states.pt"


class Run:
    """Three steps that are saved, and the losses of the next three."""

    def __init__(self, folder, ranks, ep, **options):
        self.options = options | {"model": published(folder / "base", "qwen3")}
        self.root = folder / "run"
        train(moe_job, ranks, ep=ep, save=self.root, **self.options)
        self.continued = train(moe_job, ranks, ep=ep, load=self.root, **self.options)

    def assert_resumes(self, view, ranks, ep):
        assert_same_losses(train(moe_job, ranks, ep=ep, load=view, **self.options), self.continued)


@pytest.fixture(scope="module")
def zero2(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("zero2"), 2, 2)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("plain"), 2, 2, zero=0, group_size=9000)


@pytest.mark.parametrize(("dp", "ep"), [(4, None), (3, 1)])
def test_it_resumes_at_other_sizes(ckptfs, zero2, dp, ep):
    zero2.assert_resumes(ckptfs.mount(zero2.root, dp=dp, ep=ep, strict="on"), dp, ep or 2)


def test_a_view_of_a_view_has_the_state_that_deepspeed_saved(ckptfs, zero2):
    wider = ckptfs.export(zero2.root, dp=12, ep=4, strict="on")
    back = ckptfs.mount(wider, dp=2, ep=2, strict="on")
    assert listing(back / TAG) == listing(zero2.root / TAG)
    for name in listing(zero2.root / TAG):
        got, want = load(back / TAG / name), load(zero2.root / TAG / name)
        for state in got, want:
            state.get("optimizer_state_dict", {}).pop("loss_scaler", None)
            for shapes in state.get("param_shapes", []):
                shapes.update({name: tuple(shape) for name, shape in shapes.items()})
        assert_same(got, want, name)
    ckptfs.run("verify", zero2.root, wider)


def test_groups_of_experts_are_closed_where_the_job_closes_them(ckptfs, tmp_path):
    run = Run(tmp_path, 2, 2, zero=1, group_size=9000, data_first=True, round_robin=True)
    ckptfs.refuses(run.root, "max_group_size", "rules=FILE", ep=1)
    run.assert_resumes(ckptfs.mount(run.root, dp=4, strict="on"), 4, 2)
    rules = tmp_path / "rules.json"
    rules.write_text(json.dumps({"facts": {"$expert_group_size": 9000}}))
    run.assert_resumes(ckptfs.mount(run.root, ep=1, rules=rules, strict="on"), 2, 1)


def test_it_resumes_without_zero(ckptfs, plain, tmp_path):
    rules = tmp_path / "rules.json"
    rules.write_text(json.dumps({"facts": {"$expert_group_size": 9000}}))
    plain.assert_resumes(ckptfs.mount(plain.root, ep=1, dp=1, rules=rules, strict="on"), 1, 1)
    root = shutil.copytree(plain.root, tmp_path / "run")
    (root / TAG / SECOND).unlink()
    ckptfs.refuses(root, "expp_rank_1_", "optimizer=drop", ep=1)


def test_an_expert_rank_of_another_step_is_named(ckptfs, plain, tmp_path):
    rules = tmp_path / "rules.json"
    rules.write_text(json.dumps({"facts": {"$expert_group_size": 9000}}))
    root = shutil.copytree(plain.root, tmp_path / "run")
    ckptfs.mount(plain.root, ep=1, rules=rules, strict="on")
    saved = load(root / TAG / SECOND)
    for entry in saved["optimizer"]["state"].values():
        entry["step"] += 1
    torch.save(saved, root / TAG / SECOND)
    ckptfs.refuses(root, SECOND, "different steps", "optimizer=drop", ep=1, rules=rules)


def test_a_partition_saved_at_another_ep_is_named(ckptfs, zero2, tmp_path):
    root = shutil.copytree(zero2.root, tmp_path / "run")
    (other,) = (ckptfs.export(zero2.root, ep=1) / TAG).glob("*zero_pp_rank_1_*")
    shutil.copyfile(other, root / TAG / other.name)
    ckptfs.refuses(root, other.name, "expert-parallel sizes (2 and 1)", "optimizer=drop", dp=4)


def test_views_that_no_job_could_load_are_refused(ckptfs, zero2):
    ckptfs.refuses(zero2.root, "dp=3", "multiple of ep=2", dp=3)
    ckptfs.refuses(zero2.root, "ep=3", "4 experts", dp=3, ep=3)
    ckptfs.refuses(zero2.root, "deepspeed_moe", "leave out as=", config=zero2.options["model"], **{"as": "hf"})


def test_autoep_is_refused_by_name(ckptfs, zero2, tmp_path):
    path = shutil.copytree(zero2.root, tmp_path / "run") / TAG / "mp_rank_00_model_states.pt"
    torch.save(load(path) | {"ds_autoep_layers": [{"moe_layer_id": 0}]}, path)
    ckptfs.refuses(tmp_path / "run", "AutoEP", dp=4)


def test_a_missing_or_misplaced_expert_is_named(ckptfs, zero2, tmp_path):
    root = shutil.copytree(zero2.root, tmp_path / "run")
    second, third = (root / TAG / f"layer_1_expert_{number}_mp_rank_00_model_states.pt" for number in (2, 3))
    third.unlink()
    ckptfs.refuses(root, third.name, "missing", dp=4)
    second.rename(third)
    shutil.copy(zero2.root / TAG / third.name, second)
    ckptfs.refuses(root, second.name, "expert 2", dp=4)
