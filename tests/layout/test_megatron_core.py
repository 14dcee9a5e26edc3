"""Megatron Core's GPTModel and optimizers save the sources here, and load the views."""

import re

import pytest
import torch

from layout.megatron_job import Rank
from layout.megatron_models import TAG, Job, Megatron, shard_path, state_of
from support.ranks import run_ranks
from support.trees import assert_same, load

TOKENS = torch.tensor([[3, 49, 0, 17, 25, 31], [48, 1, 12, 12, 40, 7]])


def run(job, work, dp=1):
    return run_ranks(job.mp * job.pp * job.ep * dp, lambda _: work())


def resume(model, root, job):
    """Builds the rank that the checkpoint's own `args` describe, and loads its weights strictly."""
    rank = Rank(model, load(shard_path(root, job))["args"])
    state = load(shard_path(root, job, *rank.place))
    rank.load_weights(state)
    return rank, state


def logits(model, root, job):
    return run(job, lambda: resume(model, root, job)[0].logits(TOKENS))[-1][..., : model.vocab]


@pytest.mark.parametrize(
    ("model", "views"),
    [
        (
            Megatron(dtype=torch.float32, layers=4),
            [Job(mp=3), Job(mp=2, pp=2, vpp=2), Job(pp=2, stages=(0, 1, 4)), Job(pp=4, stages=(0, 0, 1, 4, 4))],
        ),
        (Megatron(dtype=torch.float32, layers=2, groups=6, gated=True, tied=False), [Job(mp=3, pp=2)]),
        (Megatron(dtype=torch.float32, layers=2, groups=2), [Job(mp=4)]),
    ],
    ids=["tied", "grouped and gated", "more ranks than groups"],
)
def test_the_model_computes_the_same_at_any_size(ckptfs, tmp_path, model, views):
    want = logits(model, model.save(tmp_path / "whole", Job()), Job())
    source = model.save(tmp_path / "source", Job(mp=2, pp=2))
    for view in views:
        with ckptfs.mount(source, **view.options()) as mount:
            torch.testing.assert_close(logits(model, mount.path, view), want, rtol=1e-3, atol=1e-3)


def wanted_state(model, job, rank):
    """The rank's master weights and moments, cut from whole tensors as its weights are."""
    tensor_rank, stage, expert_rank = rank.place
    return {
        (turn, kind): model.chunk(job, tensor_rank, turn * job.pp + stage, expert_rank, state_of(kind))
        for turn in range(job.vpp)
        for kind in ("master", "exp_avg", "exp_avg_sq")
    }


def save_job(model, job, root, distributed, dp=1, **settings):
    """Saves as Megatron-LM's save_checkpoint does."""

    def work():
        rank = Rank(model, model.arguments(job))
        state = model.state(job, *rank.place)
        rank.load_weights(state)
        optimizer = rank.optimizer(distributed, **settings)
        wanted = wanted_state(model, job, rank)
        for turn, name, kind, tensor, span in rank.optimizer_tensors(optimizer):
            tensor.copy_(wanted[turn, kind][name].flatten()[span])
        path = shard_path(root, job, *rank.place)
        path.parent.mkdir(parents=True, exist_ok=True)
        if distributed:
            optimizer.save_parameter_state(path.with_name("distrib_optim.pt"))
        if rank.saves:
            torch.save(state | rank.weights() | {"optimizer": optimizer.state_dict()}, path)

    run(job, work, dp)
    (root / "latest_checkpointed_iteration.txt").write_text("100")
    return root


def assert_resumes(model, root, job, distributed, dp=1):
    def work():
        rank, state = resume(model, root, job)
        optimizer = rank.optimizer(distributed)
        optimizer.load_state_dict(state["optimizer"])
        if distributed:
            for part in optimizer.chained_optimizers:
                for entry in part.optimizer.state.values():
                    del entry["step"]  # Megatron's loader expects Apex's Adam, which keeps it in the group
            optimizer.load_parameter_state(shard_path(root, job, *rank.place).with_name("distrib_optim.pt"))
        wanted = wanted_state(model, job, rank)
        tensors = list(rank.optimizer_tensors(optimizer))
        assert tensors
        for turn, name, kind, tensor, span in tensors:
            assert_same(tensor, wanted[turn, kind][name].flatten()[span], f"{kind} of {name}")

    run(job, work, dp)


def assert_same_files(got, want):
    names = sorted(path.relative_to(want) for path in (want / TAG).glob("*/*"))
    assert sorted(path.relative_to(got) for path in (got / TAG).glob("*/*")) == names
    for name in names:
        assert_same(load(got / name), load(want / name), str(name))


# Every piece is a multiple of 64 elements at these sizes, as it is in a model of real size.
WIDE = {"hidden": 192, "heads": 6, "groups": 6, "inner": 6, "biased": False}


@pytest.mark.parametrize(
    ("model", "distributed", "jobs"),
    [
        (Megatron(layers=4, gated=True), False, [Job(mp=2, pp=2), Job(mp=3), Job(pp=2, vpp=2)]),
        (Megatron(layers=2, tied=False, dtype=torch.float32), False, [Job(mp=2), Job(pp=2)]),
        (Megatron(layers=2, experts=6, biased=False), False, [Job(pp=2, ep=2), Job(mp=2), Job(ep=3)]),
        (Megatron(layers=4, gated=True, **WIDE), True, [Job(mp=2, pp=2), Job(mp=3), Job(pp=2, vpp=2)]),
        (Megatron(layers=2, experts=6, **WIDE), True, [Job(pp=2, ep=2), Job(mp=2), Job(ep=3)]),
    ],
    ids=["plain", "fp32", "plain experts", "distributed", "distributed experts"],
)
def test_optimizer_state_is_what_the_other_job_would_have_saved(ckptfs, tmp_path, model, distributed, jobs):
    saved = [save_job(model, job, tmp_path / str(job), distributed) for job in jobs]
    for source, job, want in zip(saved[-1:] + saved, jobs, saved):  # each from the one before it
        with ckptfs.mount(source, **job.options()) as mount:
            assert_same_files(mount.path, want)
    assert_resumes(model, ckptfs.mount(saved[0], **jobs[-1].options()).path, jobs[-1], distributed)


def test_distributed_state_resumes_at_another_data_parallel_size(ckptfs, tmp_path):
    model = Megatron(layers=2, **WIDE)
    source = save_job(model, Job(), tmp_path / "source", True, dp=3)
    assert_resumes(model, ckptfs.mount(source, mp=2).path, Job(mp=2), True, dp=2)


def assert_only_dropping_helps(ckptfs, model, source, view, *message):
    ckptfs.refuses(source, *message, "optimizer=drop", **view.options())
    mount = ckptfs.mount(source, optimizer="drop", **view.options())
    assert [path.name for path in shard_path(mount, view).parent.iterdir()] == ["model_optim_rng.pt"]
    state = load(shard_path(mount, view))
    assert_same(state, model.state(view, 0, 0, 0) | {"optimizer": None, "args": state["args"]}, ordered=False)


def test_the_state_of_a_job_that_pads_nothing(ckptfs, tmp_path):
    """As Megatron Core wrote it before it aligned parameters."""
    model = Megatron(layers=2)
    saved = {job.mp: save_job(model, job, tmp_path / str(job.mp), True) for job in (Job(), Job(mp=2))}
    for path in tmp_path.rglob("distrib_optim.pt"):
        weights = load(path.with_name("model_optim_rng.pt"))["model"].values()
        sizes = [weight.numel() for weight in weights if weight is not None][::-1]
        state = load(path)
        (buffer,) = state[0].values()
        for kind in "param", "exp_avg", "exp_avg_sq":
            slots = buffer[kind].split([-(-size // 64) * 64 for size in sizes[:-1]] + sizes[-1:])
            buffer[kind] = torch.cat([slot[:size] for slot, size in zip(slots, sizes)])
        buffer["numel_unpadded"] = sum(sizes)
        torch.save(state, path)
    assert_same_files(ckptfs.mount(saved[1], mp=2).path, saved[2])


def test_experts_are_compared_with_their_masters_even_under_a_mean(ckptfs, tmp_path):
    """The buffers are padded, so their order is inferred, and these master weights are unlike the weights."""
    source = save_job(Megatron(layers=1, experts=2, biased=False), Job(ep=2), tmp_path / "source", True)
    view = ckptfs.mount(source, mp=2, ep=2, replicas="mean")
    with pytest.raises(OSError, match="Input/output"):
        shard_path(view, Job(mp=2, ep=2)).read_bytes()
    assert re.search(r"experts\S* differs from its master weights", view.errors())


def with_unknown_buckets(source):
    """Their size follows from their number, by a formula that has changed between versions."""
    state = load(shard_path(source, Job()))
    vars(state["args"]).update(overlap_grad_reduce=True, ddp_num_buckets=1)
    torch.save(state, shard_path(source, Job()))
    return source


def test_padding_between_unknown_buckets_is_refused_but_at_its_own_sizes(ckptfs, tmp_path):
    model = Megatron(layers=2)
    source = with_unknown_buckets(save_job(model, Job(), tmp_path / "source", True))
    assert_only_dropping_helps(ckptfs, model, source, Job(mp=2), "distrib_optim.pt", "is not certain")
    assert_same_files(ckptfs.mount(source, mp=1).path, source)
    ckptfs.refuses(source, "another type", "optimizer=drop", dtype="fp16")
    shard_path(source, Job()).with_name("distrib_optim.pt").unlink()
    ckptfs.refuses(source, "distrib_optim.pt: it is missing", "optimizer=drop", mp=1)


def test_distributed_state_that_the_view_would_pad_is_refused(ckptfs, tmp_path):
    model = Megatron(layers=1, **WIDE | {"inner": 192, "biased": True})
    source = with_unknown_buckets(save_job(model, Job(), tmp_path / "source", True))
    assert_only_dropping_helps(ckptfs, model, source, Job(mp=2), "a job would pad", "valid sizes: 1 3")


def test_further_groups_follow_mp_but_not_pp(ckptfs, tmp_path):
    model = Megatron(layers=2)
    jobs = Job(pp=2), Job(mp=2, pp=2)
    source, want = (save_job(model, job, tmp_path / str(job), False, decoupled_lr=0.0) for job in jobs)
    assert_same_files(ckptfs.mount(source, mp=2).path, want)
    assert_only_dropping_helps(ckptfs, model, source, Job(), "more than Megatron-LM's two groups")
