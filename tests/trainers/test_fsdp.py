"""FSDP's files of one rank each, as verl saves them."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from accelerate import FullyShardedDataParallelPlugin, PartialState
from accelerate.utils import load_fsdp_model, load_fsdp_optimizer, save_fsdp_model, save_fsdp_optimizer
from safetensors.torch import load_file
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from jobs import fsdp_job
from support.finetune import assert_holds, assert_same_losses, published, train, trained
from support.mounts import contents, listing
from support.ranks import run_ranks
from support.trees import assert_same, load

AS_HF = {"as": "hf", "strict": "on"}
ACTOR = "global_step_3/actor"


class Run:
    def __init__(self, folder, kind, ranks, **options):
        self.base = published(folder / "base", kind, tie_word_embeddings=True)
        self.options = options | {"model": self.base}
        self.weights = trained(fsdp_job, ranks, folder, **self.options)
        self.root = folder / "run"
        self.actor = self.root / ACTOR


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("fsdp2"), "qwen3_moe", 2, freeze="layers.0.self_attn")


@pytest.fixture(scope="module")
def continued(run, tmp_path_factory):
    """The losses of going on with no view, and the folder that is saved after them."""
    later = tmp_path_factory.mktemp("later")
    return train(fsdp_job, 2, load=run.root, save=later, **run.options), later / "global_step_6/actor"


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run.root, tmp_path / "run")


def name(kind, ranks, rank):
    return f"{kind}_world_size_{ranks}_rank_{rank}.pt"


@pytest.mark.parametrize("level", ["", "global_step_3", ACTOR])
def test_it_opens_from_any_level(ckptfs, run, level):
    assert_holds(ckptfs.mount(run.root / level, **AS_HF), run.base, run.weights)


@pytest.mark.parametrize("ranks", [1, 3], ids=["alone", "the last has no expert"])
def test_it_resumes_on_another_number_of_ranks(ckptfs, run, continued, ranks):
    view = ckptfs.mount(run.root, dp=ranks, strict="on")
    files = [name(kind, ranks, rank) for kind in ("extra_state", "model", "optim") for rank in range(ranks)]
    others = [file for file in listing(run.actor) if "world_size" not in file]
    assert listing(view / ACTOR) == sorted(files + others)
    assert json.loads((view / ACTOR / "fsdp_config.json").read_text()) == {"FSDP_version": 2, "world_size": ranks}
    assert_same_losses(train(fsdp_job, ranks, load=view, **run.options), continued[0])
    ckptfs.run("verify", run.root, view, "-o", "optimizer=keep")


def test_a_view_that_changes_nothing_passes_the_files_through(ckptfs, run):
    assert contents(ckptfs.mount(run.root, dp=2, dtype="fp32", strict="on")) == contents(run.root)


def test_dtype_casts_the_weights_and_the_optimizer_can_go(ckptfs, run):
    view = ckptfs.mount(run.actor, dp=3, dtype="bf16", optimizer="drop", strict="on")
    assert not list(view.path.glob("optim*"))
    state = load(view / name("model", 3, 2))
    head, embedding = state["lm_head.weight"], state["model.embed_tokens.weight"]
    assert head.dtype == head._spec.tensor_meta.dtype == torch.bfloat16
    assert_same(head._local_tensor, run.weights["lm_head.weight"].chunk(3)[2].bfloat16())
    assert head._local_tensor.data_ptr() == embedding._local_tensor.data_ptr()


def test_verify_compares_the_optimizer(ckptfs, run, continued, copy):
    ckptfs.run("verify", run.root)
    for rank in range(2):
        shutil.copy(continued[1] / name("optim", 2, rank), copy / ACTOR)
    ckptfs.run("verify", run.root, copy)
    found = ckptfs.run("verify", run.root, copy, "-o", "optimizer=keep", status=1).stdout
    assert "step 6" in found
    assert "model.embed_tokens.weight" in found


def test_inspect_suggests_views(ckptfs, run):
    report = json.loads(ckptfs.run("inspect", run.root, "--json").stdout)
    assert report["checkpoints"][0]["sizes"]["dp"] == 2
    assert {"as=hf", "dp=4"} <= {view["options"] for view in report["views"]}


def test_hybrid_sharding_keeps_its_shards(ckptfs, tmp_path):
    hybrid = Run(tmp_path, "qwen3", 4, replicas=2)
    assert_holds(ckptfs.mount(hybrid.root, **AS_HF), hybrid.base, hybrid.weights)
    resumed = train(fsdp_job, 6, load=ckptfs.mount(hybrid.root, dp=6), model=hybrid.base, replicas=3)
    assert_same_losses(resumed, train(fsdp_job, 4, load=hybrid.root, **hybrid.options))
    for ranks in 2, 5:
        ckptfs.refuses(hybrid.root, "hybrid", "dp=4", dp=ranks)


def test_fsdp1_has_weights_but_no_optimizer_to_cut(ckptfs, tmp_path):
    old = Run(tmp_path, "qwen3", 2, version=1)
    assert_holds(ckptfs.mount(old.root, **AS_HF), old.base, old.weights)
    assert contents(ckptfs.mount(old.root, dp=2)) == contents(old.root)
    ckptfs.refuses(old.root, "FSDP1", "optimizer=drop", dp=3)
    view = ckptfs.mount(old.actor, dp=3, optimizer="drop")
    args = fsdp_job.make_parser().parse_args(["--model", str(old.base), "--version", "1"])

    def reload(rank):
        model = fsdp_job.shard(fsdp_job.load_model(args), args)
        model.load_state_dict(load(view / name("model", 3, rank)))
        return {key: tensor.full_tensor() for key, tensor in model.state_dict().items()}

    assert_same(run_ranks(3, reload)[0], dict(old.weights))


def with_accelerate(run, ranks, *, source=None, target=None):
    """Loads accelerate's rank files, or takes one step and saves them. Returns the losses of the next two steps."""
    args = fsdp_job.make_parser().parse_args(["--model", str(run.base)])

    def work(rank):
        os.environ["MASTER_ADDR"] = "127.0.0.1"
        PartialState(cpu=True)
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
        accelerator = SimpleNamespace(
            process_index=rank, num_processes=ranks, wait_for_everyone=dist.barrier, is_fsdp2=True
        )
        model = fsdp_job.shard(fsdp_job.load_model(args), args)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, factor=1)
        if source:
            load_fsdp_model(plugin, accelerator, model, source, use_dcp=False)
            load_fsdp_optimizer(plugin, accelerator, optimizer, model, source, use_dcp=False)
        else:
            fsdp_job.train_step(0, model, scheduler)
            save_fsdp_model(plugin, accelerator, model, target, use_dcp=False)
            save_fsdp_optimizer(plugin, accelerator, optimizer, model, target, use_dcp=False)
        return [fsdp_job.train_step(step, model, scheduler) for step in (1, 2)]

    return run_ranks(ranks, work)[0]


def test_accelerates_rank_files_resume_too(ckptfs, run, tmp_path):
    saved = tmp_path / "saved"
    losses = with_accelerate(run, 3, target=saved)
    for rank in range(3):
        torch.save({"rank": rank}, saved / f"rng_state_{rank}.pth")
    further = ckptfs.mount(saved, dp=4).path.glob("rng_state*")
    assert [torch.load(path)["rank"] for path in sorted(further)] == [0, 1, 2, 0]
    ckptfs.refuses(saved, "cannot express mp=", "dp=", mp=2)
    view = ckptfs.mount(saved, dp=2, strict="on")
    assert with_accelerate(run, 2, source=view.path) == pytest.approx(losses, abs=1e-5)
    ckptfs.run("verify", saved, view, "-o", "optimizer=keep")
    ckptfs.run("verify", saved, ckptfs.mount(saved, config=run.base, **AS_HF))
    for path in saved.glob("*rank2.bin"):
        path.unlink()
    ckptfs.refuses(saved, "one of 3 ranks", dp=4)


# Runs


def test_every_model_of_a_step_changes(ckptfs, run, copy):
    shutil.copytree(copy / ACTOR, copy / "global_step_3/critic")
    view = ckptfs.mount(copy, dp=3, strict="on")
    assert contents(view / "global_step_3/critic") == contents(view / ACTOR)
    assert name("optim", 3, 2) in listing(view / "global_step_3/critic")
    for source in copy, copy / "global_step_3":
        ckptfs.refuses(source, "actor/", "critic/", **AS_HF)
    report = json.loads(ckptfs.run("inspect", copy, "--json").stdout)
    assert not any("as=" in view["options"] for view in report["views"])
    assert "critic/" in ckptfs.run("verify", copy, run.root, status=1).stderr


def test_earlier_steps_raise_no_doubt_without_a_tracker(ckptfs, run, copy):
    (copy / fsdp_job.TRACKER).unlink()
    shutil.copytree(copy / "global_step_3", copy / "global_step_2")
    assert_holds(ckptfs.mount(copy, **AS_HF), run.base, run.weights)


def test_whole_weights_in_the_folder_do_not_hide_the_rank_files(ckptfs, run, copy, tmp_path):
    shutil.copy(published(tmp_path / "whole", "qwen3", vocab_size=68) / "config.json", copy / ACTOR / "huggingface")
    shutil.copy(tmp_path / "whole/model.safetensors", copy / ACTOR / "huggingface")
    for source, inside in (copy, ACTOR), (copy / ACTOR, ""):
        assert (ckptfs.mount(source, dp=3) / inside / name("model", 3, 2)).exists()
    assert len(list(ckptfs.mount(copy / ACTOR, mp=2).path.glob("huggingface/mp_rank_*"))) == 2


@pytest.mark.parametrize("options", [{"dtype": "bf16"}, {"dp": 3}])
def test_beside_another_kind_of_checkpoint_they_are_plain_files(ckptfs, run, tmp_path, options):
    published(tmp_path / "all/base", "qwen3")
    ranks = shutil.copytree(run.actor, tmp_path / "all/later")
    (ranks / name("model", 2, 1)).unlink()
    assert contents(ckptfs.mount(tmp_path / "all", **options) / "later") == contents(ranks)


def test_a_job_saves_through_the_view(ckptfs, run, tmp_path):
    (tmp_path / "saved").mkdir()
    with ckptfs.mount(run.root, dp=1, save=tmp_path / "saved") as view:
        train(fsdp_job, 1, load=view, save=view, steps=1, **run.options)
    assert (tmp_path / "saved/global_step_4/actor" / name("optim", 1, 0)).exists()
    ckptfs.refuses(run.root, "global_step_4", "dp=3", dp=3, save=tmp_path / "saved", strict="on")


def test_rank_files_inside_a_model_do_not_stand_for_it(ckptfs, run, tmp_path):
    outer = shutil.copytree(run.base, tmp_path / "outer")
    shutil.copytree(run.actor, outer / "later")
    ckptfs.run("verify", outer, run.base)


# Files that do not belong together


@pytest.mark.parametrize("kind", ["model", "optim", "extra_state"])
def test_a_missing_rank_is_named(ckptfs, copy, kind):
    (copy / ACTOR / name(kind, 2, 1)).unlink()
    ckptfs.refuses(copy, name(kind, 2, 1), "missing", dp=3)
    if kind != "model":
        ckptfs.mount(copy, **AS_HF)


@pytest.mark.parametrize("kind", ["optim", "extra_state"])
def test_a_file_of_another_step_is_named(ckptfs, copy, continued, kind):
    shutil.copy(continued[1] / name(kind, 2, 1), copy / ACTOR)
    ckptfs.refuses(copy, name(kind, 2, 1), "different saves", dp=3)


def test_a_file_of_another_rank_or_world_size_is_named(ckptfs, copy):
    shutil.copy(copy / ACTOR / name("model", 2, 0), copy / ACTOR / name("model", 2, 1))
    ckptfs.refuses(copy, name("model", 2, 1), "rank 0 of 2", **AS_HF)
    (copy / ACTOR / name("model", 4, 0)).touch()
    ckptfs.refuses(copy, name("model", 4, 0), "two world sizes", **AS_HF)


# Meshes and placements

WHOLE = torch.arange(35.0).view(5, 7)
PLACEMENTS = {
    "rows": [Shard(0), Replicate()],
    "columns": [Replicate(), Shard(1)],
    "both": [Shard(1), Shard(0)],
    "twice": [Shard(0), Shard(0)],
    "copies": [Replicate(), Replicate()],
}


def as_older_release(mesh):
    """Gives the mesh the attributes with which torch 2.6 pickles it."""
    old = {
        "device_type": "cpu",
        "mesh": mesh.mesh.clone(),
        "mesh_dim_names": mesh.mesh_dim_names,
        "_flatten_mesh_list": tuple(mesh.mesh.flatten().tolist()),
        "_dim_group_infos": [("ptd:0", mesh.mesh.tolist(), "0")],
        "_coordinate_on_dim": list(mesh.get_coordinate()),
    }
    mesh.__dict__.clear()
    mesh.__dict__.update(old)


@pytest.fixture(scope="module")
def placed(tmp_path_factory):
    """A folder of four ranks' model files for each case."""
    root = tmp_path_factory.mktemp("placed")

    def save(case, **state):
        (root / case).mkdir(exist_ok=True)
        (root / case / "config.json").write_text('{"model_type": "any"}')
        torch.save(state, root / case / name("model", 4, dist.get_rank()))

    def work(rank):
        grid, line = DeviceMesh("cpu", [[0, 2], [1, 3]]), init_device_mesh("cpu", (4,))
        save("grid", **{key: distribute_tensor(WHOLE, grid, how) for key, how in PLACEMENTS.items()})
        save("hybrid", weight=distribute_tensor(WHOLE, init_device_mesh("cpu", (2, 2)), [Replicate(), Shard(0)]))
        save("Partial", weight=DTensor.from_local(WHOLE, line, [Partial()]))
        save("_StridedShard", weight=DTensor.from_local(WHOLE, line, [_StridedShard(0, split_factor=5)]))
        save("unequal", weight=DTensor.from_local(WHOLE + rank, line, [Replicate()]), buffer=WHOLE + rank)
        local = torch.distributed._shard.sharded_tensor.Shard.from_tensor_and_offsets(WHOLE, [5 * rank, 0], rank)
        save("ShardedTensor", weight=torch.distributed._shard.sharded_tensor.init_from_local_shards([local], 20, 7))
        weight = distribute_tensor(WHOLE, line, [Shard(0)])
        as_older_release(weight.device_mesh)
        save("older", weight=weight)

    run_ranks(4, work)
    return root


def weights_of(mount):
    return load_file(mount / "model.safetensors")


def test_any_mesh_of_shard_and_replicate_is_read(ckptfs, placed):
    assert_same(weights_of(ckptfs.mount(placed / "grid", **AS_HF)), dict.fromkeys(PLACEMENTS, WHOLE))
    ckptfs.refuses(placed / "grid", "mesh of [2, 2]", "as=hf", dp=8)


def test_fsdp1_with_hybrid_sharding_is_not_rewritten(ckptfs, placed, tmp_path):
    source = shutil.copytree(placed / "hybrid", tmp_path / "hybrid")
    (source / "fsdp_config.json").write_text('{"FSDP_version": 2, "world_size": 4}')
    ckptfs.export(source, dp=6)
    (source / "fsdp_config.json").write_text('{"FSDP_version": 1, "world_size": 4}')
    for options in {"dp": 6}, {"dtype": "bf16"}:
        ckptfs.refuses(source, name("model", 4, 0), "FSDP1", "as=hf", **options)
    assert contents(ckptfs.mount(source, dp=4)) == contents(source)
    assert_same(weights_of(ckptfs.mount(source, **AS_HF)), {"weight": WHOLE})


@pytest.mark.parametrize("case", ["Partial", "_StridedShard", "ShardedTensor"])
def test_pieces_that_are_no_plain_ranges_are_refused(ckptfs, placed, case):
    ckptfs.refuses(placed / case, f"weight of {name('model', 4, 0)}", case, **AS_HF)


def test_copies_are_joined_as_replicas_says(ckptfs, placed):
    ckptfs.refuses(placed / "unequal", "weight", "replicas=first", **AS_HF)
    for replicas, want in ("first", WHOLE), ("mean", WHOLE + 1.5):
        got = weights_of(ckptfs.mount(placed / "unequal", replicas=replicas, **AS_HF))
        assert_same(got, {"weight": want, "buffer": want})


def test_the_mesh_of_older_releases_is_read_and_rewritten(ckptfs, placed):
    assert_same(weights_of(ckptfs.mount(placed / "older", **AS_HF)), {"weight": WHOLE})
    weight = load(ckptfs.mount(placed / "older", dp=3) / name("model", 3, 1))["weight"]
    mesh = weight._spec.mesh.__dict__
    assert_same(weight._local_tensor, WHOLE[2:4])
    assert_same(mesh["mesh"], torch.arange(3, dtype=torch.int32))
    assert (mesh["_flatten_mesh_list"], mesh["_coordinate_on_dim"]) == ((0, 1, 2), [1])
    assert mesh["_dim_group_infos"] == [("ptd:0", [0, 1, 2], "0")]
