"""Only state that is known to be elementwise is cut. Real optimizers make the state, and judge the view's."""

import inspect
import shutil
from functools import partial

import deepspeed
import pytest
import torch
import torch.distributed.checkpoint as dcp

from jobs import job
from jobs.launch import JOB_OPTIONS, distance, launch
from layout.megatron_models import Job, Megatron, shard_path
from optimizer.made_up import Training, assert_files, save
from support.models import Gpt, noise, shard_name
from support.mounts import listing
from support.trees import assert_same, load

MODEL = Gpt(layers=1, dtype=torch.float32)
TRAINING = Training(MODEL)
OPTIONS = {"heads": MODEL.heads, "qkv": "blocks"}


def stepped(kind, mp, rank):
    """The state of a real optimizer that has updated one rank's pieces twice."""
    names = TRAINING.groups()[0] if kind is torch.optim.Muon else list(MODEL.weights)
    params = {name: torch.nn.Parameter(MODEL.shard(mp, rank)[name]) for name in names}
    accepted = inspect.signature(kind).parameters
    options = {"momentum": 0.5, "amsgrad": True, "centered": True}
    optimizer = kind(params.items(), **{key: value for key, value in options.items() if key in accepted})
    for step in range(2):
        for name, param in params.items():
            param.grad = TRAINING.tensor(f"gradient {step}", name, mp, rank)
        optimizer.step()
    return optimizer.state_dict()


NOT_ELEMENTWISE = {"Optimizer", "Adafactor", "LBFGS", "SparseAdam"}  # the last needs sparse gradients
KINDS = [name for name, kind in vars(torch.optim).items() if isinstance(kind, type) and name not in NOT_ELEMENTWISE]


@pytest.mark.parametrize("name", KINDS)
def test_torchs_optimizers_get_the_state_that_they_would_have_had(ckptfs, tmp_path, name):
    optimizer = partial(stepped, getattr(torch.optim, name))
    mount = ckptfs.mount(save(tmp_path, TRAINING.files(optimizer, 2)), mp=3, strict="on", **OPTIONS)
    torch.testing.assert_close(load(mount / shard_name(1))["optimizer"]["state"], optimizer(3, 1)["state"])


def test_adafactor_is_kept_only_where_nothing_is_cut(ckptfs, tmp_path):
    files = TRAINING.files(partial(stepped, torch.optim.Adafactor), 2)
    ckptfs.refuses(save(tmp_path, files), "row_var", "optimizer=drop", mp=3, **OPTIONS)
    assert_files(ckptfs.mount(tmp_path, mp=2, strict="on", **OPTIONS), files)


def with_values(values):
    def optimizer(mp, rank):
        saved = TRAINING.plain(mp, rank)
        for entry in saved["state"].values():
            entry |= values(entry, rank)
        return saved

    return TRAINING.files(optimizer, 2)


REFUSED = {
    "one number for a whole tensor": lambda entry, _: {"exp_avg_sq": entry["exp_avg_sq"].sum()},
    "quantized": lambda entry, _: {"exp_avg": entry["exp_avg"].to(torch.float8_e4m3fn)},
    "differs between ranks": lambda _, rank: {"exp_avg_scale": torch.tensor(rank + 1.0)},
    "1-bit LAMB": lambda *_: {"lamb_coeff_freeze": 0.5},
    "1-bit compression": lambda entry, _: {"worker_error": entry["exp_avg"] / 2},
    "preconditioner": lambda entry, _: {"Q_L": entry["exp_avg"] / 2},
    "another type": lambda entry, rank: {"exp_avg": entry["exp_avg"].half()} if rank else {},
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_is_known_to_be_wrong_is_refused_where_it_would_be_cut(ckptfs, tmp_path, words):
    source = save(tmp_path, with_values(REFUSED[words]))
    ckptfs.refuses(source, words, "optimizer=drop", mp=3, **OPTIONS)
    ckptfs.mount(source, mp=2, strict="on", **OPTIONS)


@pytest.mark.parametrize("values", [lambda entry, _: {"novel": entry["exp_avg"] / 2}, lambda *_: {"novel": 3}])
def test_an_unknown_key_is_a_doubt(ckptfs, tmp_path, values):
    source = save(tmp_path, with_values(values))
    assert "novel is not known" in ckptfs.mount(source, mp=3, **OPTIONS).log()
    ckptfs.refuses(source, "novel", "optimizer=drop", mp=3, strict="on", **OPTIONS)
    ckptfs.mount(source, mp=2, strict="on", **OPTIONS)


def test_a_distributed_checkpoint_is_held_to_the_same_list(ckptfs, tmp_path):
    def saved(key, dtype=torch.float32):
        state = {name: {key: noise(name, *whole.shape, dtype=dtype)} for name, whole in MODEL.weights.items()}
        dcp.save({"model": MODEL.weights, "mine": {"state": state}}, checkpoint_id=tmp_path / key)
        return tmp_path / key

    want = {name: {"sum": MODEL.cut(name, noise(name, *whole.shape), 2, 1)} for name, whole in MODEL.weights.items()}
    mount = ckptfs.mount(saved("sum"), mp=2, strict="on", **OPTIONS)
    assert_same(load(mount / shard_name(1))["mine"]["state"], want, ordered=False)
    ckptfs.refuses(saved("novel"), "novel is not known", mp=2, strict="on", **OPTIONS)
    ckptfs.refuses(saved("state1", torch.uint8), "quantized", "optimizer=drop", mp=2, **OPTIONS)
    ckptfs.mount(tmp_path / "state1", mp=1, strict="on", **OPTIONS)


def gather_any_shapes(outputs, own, group=None, **_):
    """As NCCL does, and ZeRO 3's Muon needs; gloo takes only equal shapes."""
    outputs[torch.distributed.get_rank()].copy_(own)
    for rank, output in enumerate(outputs):
        (work := torch.distributed.broadcast(output, rank, group, async_op=True)).wait()
    return work


def train_with_muon(args):
    """Runs in a forked rank. DeepSpeed makes this optimizer itself, from the configuration."""
    torch.compiler.set_stance("force_eager")
    deepspeed.comm.all_gather = gather_any_shapes
    initialize = deepspeed.initialize
    deepspeed.initialize = lambda model, optimizer, **how: initialize(
        model=model, model_parameters=list(model.parameters()), **how
    )
    args.config = {
        "optimizer": {"type": "Muon", "params": {"torch_adam": True}},
        "zero_optimization": {"stage": args.zero, "reduce_scatter": False, "reduce_bucket_size": 10**5},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 0.02, "warmup_max_lr": 0.02}},
    }
    job.MICRO_BATCH = job.GLOBAL_BATCH // args.dp  # ZeRO 3 would apply Muon to each micro batch
    return job.train(args)


@pytest.mark.parametrize(("zero", "saved", "dp"), [(1, 2, 3), (2, 3, 1), (3, 2, 1)])
def test_muon_follows_its_curve_under_zero(ckptfs, tmp_path, zero, saved, dp):
    curve = launch(saved, train_with_muon, zero=zero, dp=saved, steps=6, save=tmp_path, save_after=3)
    mount = ckptfs.mount(tmp_path, dp=dp, strict="on", **JOB_OPTIONS)
    assert distance(launch(dp, train_with_muon, zero=zero, dp=dp, steps=3, load=mount), curve[3:]) < 1e-3


@pytest.mark.parametrize("is_layer_wise", [False, True])
def test_megatrons_muon_is_never_cut(ckptfs, tmp_path, is_layer_wise):
    """Megatron chains Muon for the layers' matrices with Adam for the rest."""
    model, sizes = Megatron(layers=2, dtype=torch.float32), Job(mp=2)

    def chain(weights):
        params = {name: torch.nn.Parameter(weight.clone()) for name, weight in weights.items() if weight is not None}
        matrices = [params.pop(name) for name in list(params) if "layers" in name and params[name].dim() == 2]
        optimizers = torch.optim.Muon(matrices), torch.optim.Adam(params.values())
        for param in [*matrices, *params.values()]:
            param.grad = param.data / 2
        for optimizer in optimizers:
            optimizer.step()
        return [optimizer.state_dict() for optimizer in optimizers]

    model.save(
        tmp_path, sizes, lambda state, _: state.update(optimizer=None if is_layer_wise else chain(state["model"]))
    )
    for path in tmp_path.rglob("model_optim_rng.pt") if is_layer_wise else ():
        torch.save(chain(load(path)["model"]), path.with_name("layer_wise_optimizer_0.pt"))

    ckptfs.refuses(tmp_path, "optimizer=drop", mp=3)
    dropped = ckptfs.mount(tmp_path, mp=3, optimizer="drop", strict="on")
    assert listing(shard_path(dropped, Job(mp=3), 1).parent) == ["model_optim_rng.pt"]
    assert_same(load(shard_path(dropped, Job(mp=3), 1)), model.state(Job(mp=3), 1, 0, 0) | {"optimizer": None})
    if not is_layer_wise:
        kept = ckptfs.mount(tmp_path, mp=2, strict="on")
        assert_same(load(shard_path(kept, sizes, 1)), load(shard_path(tmp_path, sizes, 1)))


@pytest.mark.parametrize(("options", "is_doubt"), [({"dampening": 0}, False), ({}, True)])
def test_momentum_under_zero_must_be_known_as_sgds(ckptfs, tmp_path, options, is_doubt):
    def files(dp):
        files = TRAINING.zero_files(1, dp)
        for name in set(files) - {shard_name(0)}:
            inner = files[name]["optimizer_state_dict"]["base_optimizer_state"]
            inner["state"] = {index: {"momentum_buffer": e["exp_avg"]} for index, e in inner["state"].items()}
            inner["param_groups"] = [group | options for group in inner["param_groups"]]
        return files

    mount = ckptfs.mount(save(tmp_path, files(2)), dp=3, **OPTIONS)
    assert_files(mount, files(3))
    assert ("Muon" in mount.log()) == is_doubt


@pytest.mark.parametrize(
    ("stage", "overwritten", "optimizer"), [(2, "1_mp_rank_00", None), (3, "0_mp_rank_01", "drop")]
)
def test_a_file_copied_over_another_ranks_is_a_doubt(ckptfs, tmp_path, stage, overwritten, optimizer):
    source = save(tmp_path, TRAINING.zero_files(2, 3, stage=stage))
    ckptfs.mount(source, mp=1, strict="on", optimizer=optimizer, **OPTIONS).unmount()
    names = [f"zero_pp_rank_{ranks}_optim_states.pt" for ranks in ("0_mp_rank_00", overwritten)]
    shutil.copy(source / names[0], source / names[1])
    ckptfs.refuses(source, *names, "copied over", mp=1, strict="on", optimizer=optimizer, **OPTIONS)
