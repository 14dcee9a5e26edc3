"""Optimizer state into torch_dist, and out of its buckets. Megatron-LM resumes, and must follow the same curve."""

import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

from pretraining.models import EP2, FLAGS, PP2, TP2
from support.docs import commands_for
from support.megatron_lm import printed_flags
from support.mounts import listing
from support.sandbox import needs_root, run_in_sandbox

DISTRIBUTED = "--use-distributed-optimizer"
BUCKETS = f"--bf16 {DISTRIBUTED} --overlap-grad-reduce --ddp-bucket-size 20000"
VPP2 = f"{PP2} --num-layers-per-virtual-pipeline-stage 1"
MTP = "--mtp-num-layers 1"


def assert_resumes(got, want, tolerance):
    assert got == pytest.approx({step: want[step] for step in (4, 5, 6)}, abs=tolerance)


@pytest.mark.parametrize(
    ("kind", "flags", "saved", "view", "resumed"),
    [
        ("qwen3", "", TP2, {}, PP2),
        ("qwen3", DISTRIBUTED, PP2, {}, TP2),
        ("qwen3", f"{DISTRIBUTED} --overlap-grad-reduce --ddp-bucket-size 9000", TP2, {}, ""),
        ("mixtral", "", EP2, {"ep": 1}, PP2),
        ("qwen2_moe", "", PP2, {"ep": 2}, EP2),
        ("deepseek_v3", DISTRIBUTED, EP2, {}, EP2),
    ],
)
def test_per_rank_files_resume_as_torch_dist(ckptfs, megatron, tmp_path, kind, flags, saved, view, resumed):
    want = megatron.losses(2, FLAGS[kind], flags, saved, f"--ckpt-format torch --save-interval 3 --save {tmp_path}")
    mount = ckptfs.mount(tmp_path, format="torch_dist", strict="on", **view)
    assert not list(mount.path.glob("*/mp_rank_*"))
    assert_resumes(megatron.losses(2, FLAGS[kind], flags, resumed, f"--load {mount} --ckpt-step 3"), want, 2e-4)


def test_master_weights_of_a_plain_optimizer(ckptfs, megatron, tmp_path):
    flags = f"{FLAGS['llama']} --bf16 {TP2}"
    want = megatron.losses(2, flags, f"--ckpt-format torch --save-interval 3 --save {tmp_path}")
    view = ckptfs.mount(tmp_path, format="torch_dist")
    assert_resumes(megatron.losses(2, flags, f"--load {view} --ckpt-step 3"), want, 1e-6)
    ckptfs.refuses(tmp_path, "optimizer=drop", format="torch_dist", dtype="fp32")


@pytest.mark.parametrize(
    ("flags", "view", "resumed"),
    [("", {"mp": 1, "pp": 2}, PP2), ("--overlap-grad-reduce --ddp-bucket-size 9000", {"mp": 1}, "")],
)
def test_a_padded_distrib_optim_is_cut_anew(ckptfs, megatron, tmp_path, flags, view, resumed):
    """Qwen3's norms of 12 elements are padded to 64."""
    flags = f"{FLAGS['qwen3']} {DISTRIBUTED} {flags} --ckpt-format torch --padded-vocab-size 256"
    want = megatron.losses(2, flags, TP2, f"--save-interval 3 --save {tmp_path}")
    mount = ckptfs.mount(tmp_path, vocab=256, **view)
    assert_resumes(megatron.losses(2, flags, resumed, f"--load {mount} --ckpt-step 3"), want, 2e-4)


def saved_state(folder):
    """The optimizer's tensors, as torch reads them. Of two names for one, the stacked."""
    (tag,) = folder.glob("iter_*")
    listed = dcp.FileSystemReader(tag).read_metadata().state_dict_metadata
    state = {key: torch.zeros(entry.size) for key, entry in listed.items() if key.startswith("optimizer.state.")}
    dcp.load(state, checkpoint_id=tag)
    return state


@pytest.mark.parametrize(
    ("kind", "ranks", "saved"),
    [
        ("qwen3", 4, f"{TP2} {VPP2}"),
        ("gpt_bigcode", 2, f"{PP2} --decoder-first-pipeline-num-layers 3"),
        ("qwen2_moe", 4, f"{EP2} {PP2}"),
        ("deepseek_v3", 2, f"{PP2} {MTP}"),
        ("deepseek_v3", 2, EP2),
        ("gpt_oss", 2, EP2),
    ],
)
def test_buckets_hold_what_megatron_itself_files_by_name(ckptfs, megatron, tmp_path, kind, ranks, saved):
    for name, form in ("buckets", ""), ("names", "--dist-ckpt-optim-fully-reshardable"):
        megatron.losses(ranks, FLAGS[kind], BUCKETS, saved, form, f"--exit-interval 2 --save {tmp_path / name}")
    want = saved_state(tmp_path / "names")
    assert len(want) > 20
    for name in "buckets", "names":
        got = saved_state(ckptfs.export(tmp_path / name, format="torch_dist", strict="on"))
        torch.testing.assert_close({key: got[key] for key in want}, want, rtol=0, atol=0)


@pytest.fixture(scope="module")
def buckets(megatron, tmp_path_factory):
    folder = tmp_path_factory.mktemp("buckets")
    flags = f"{FLAGS['qwen3']} {BUCKETS}"
    for name, form in ("run", ""), ("control", "--dist-ckpt-optim-fully-reshardable"):
        megatron.losses(2, flags, TP2, form, f"--exit-interval 3 --save {folder / name}")
    return folder, flags


def test_buckets_resume_where_megatron_refuses(ckptfs, megatron, buckets):
    folder, flags = buckets
    with pytest.raises(RuntimeError, match="dp_reshardable"):
        megatron.losses(2, flags, PP2, f"--load {folder / 'run'}")
    view = ckptfs.mount(folder / "run", pp=2, strict="on")
    assert "--padded-vocab-size 256" in view.log()
    got = megatron.losses(2, printed_flags(view.log()), BUCKETS, PP2, f"--load {view}")
    assert_resumes(got, megatron.losses(2, flags, PP2, f"--load {folder / 'control'}"), 1e-6)
    ckptfs.run("verify", view)
    ckptfs.run("verify", folder / "run", folder / "control", "-o", "optimizer=keep")


def test_the_formats_of_a_source_with_an_optimizer(ckptfs, buckets):
    source = buckets[0] / "run"
    ckptfs.refuses(source, "optimizer=drop", format="torch")
    ckptfs.refuses(source, "format=torch_dist", weights="master")
    assert "iter_0000003/mp_rank_00/model_optim_rng.pt" in listing(ckptfs.mount(source, optimizer="drop"))
    views = ckptfs.mount(source)
    assert not saved_state(views / "mp1-optimizer=drop-format=torch_dist")


def test_state_in_another_order_fails_the_read(ckptfs, megatron, tmp_path):
    """Under --te-keys the job claims Transformer Engine's layers, whose parameters come in another order."""
    megatron.losses(
        1, FLAGS["llama"], BUCKETS, f"--te-keys --ddp-bucket-size 9000000 --exit-interval 1 --save {tmp_path}"
    )
    for replicas in ("check", "first", "mean"):
        view = ckptfs.mount(tmp_path, format="torch_dist", replicas=replicas)
        with pytest.raises(OSError, match="Input/output"):
            (view / "iter_0000001/__0_0.distcp").read_bytes()
        assert "optimizer=drop" in view.errors()
        assert "replicas=" not in view.errors()


def test_a_missing_bucket_is_refused(ckptfs, buckets, tmp_path):
    path = shutil.copytree(buckets[0] / "run", tmp_path / "run") / "iter_0000003/.metadata"
    metadata = pickle.loads(path.read_bytes())
    for key in [key for key in metadata.state_dict_metadata if "idx_1.gbuf" in key and "bucket_idx_1." in key]:
        del metadata.state_dict_metadata[key]
    path.write_bytes(pickle.dumps(metadata))
    ckptfs.refuses(tmp_path / "run", "buckets", "optimizer=drop", mp=4)
    ckptfs.mount(tmp_path / "run", mp=4, optimizer="drop")


@needs_root
def test_the_command_in_the_manual(buckets, tmp_path):
    (tmp_path / "checkpoints").symlink_to(buckets[0] / "run")
    script = "".join(commands_for("training.md", __file__)) + "ls /mnt/job/iter_0000003"
    assert "common.pt" in run_in_sandbox(script, tmp_path).split()
