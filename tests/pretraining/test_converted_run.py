"""as=megatron,optimizer=keep. Megatron-LM resumes with the printed flags, and must follow the source job's curve."""

import shutil

import pytest
import torch

from jobs import job, megatron_deepspeed_job
from jobs.launch import launch
from pretraining.models import EP2, FLAGS, PP2, TP2, VOCAB, save
from pretraining.test_optimizer import BUCKETS, assert_resumes
from reliability.test_every_source import DIGESTS, digest
from support.docs import commands_for
from support.megatron_lm import printed_flags
from support.mounts import listing, option_list
from support.sandbox import needs_root, run_in_sandbox
from support.sources import replace_trained_values
from support.trees import load

KEEP = {"as": "megatron", "optimizer": "keep"}
LOCAL = KEEP | {"dialect": "local", "strict": "on"}
OF_DEEPSPEED = LOCAL | {"vocab": job.VOCAB}


def resumed(megatron, ranks, view, *flags):
    return megatron.losses(ranks, printed_flags(view.log()), *flags, f"--load {view}")


def train_with_deepspeed(folder, ranks, **options):
    return launch(ranks, megatron_deepspeed_job.train, save=folder, **options)


@pytest.mark.parametrize(("ranks", "sizes"), [(4, {"tp": 2, "pp": 2, "zero": 1}), (2, {"zero": 3})])
def test_zero_resumes_in_megatron(ckptfs, megatron, tmp_path, ranks, sizes):
    want = train_with_deepspeed(tmp_path, ranks, **sizes)
    view = ckptfs.mount(tmp_path, **OF_DEEPSPEED)
    assert_resumes(resumed(megatron, 1, view, megatron_deepspeed_job.MEGATRON_FLAGS), want, 2e-5)


@pytest.mark.parametrize(
    ("kind", "saved", "sizes"),
    [("qwen3", f"{TP2} --ckpt-format torch", PP2), ("deepseek_v3", EP2, EP2)],
)
def test_megatrons_own_files_resume(ckptfs, megatron, tmp_path, kind, saved, sizes):
    want = megatron.losses(2, FLAGS[kind], saved, f"--save-interval 3 --save {tmp_path}")
    view = ckptfs.mount(tmp_path / "iter_0000003", vocab=VOCAB, **LOCAL)
    training = "--moe-router-bias-update-rate 0.1" * (kind == "deepseek_v3")
    assert_resumes(resumed(megatron, 2, view, sizes, training), want, 2e-4)


def test_buckets_keep_their_master_weights(ckptfs, megatron, tmp_path):
    want = megatron.losses(1, FLAGS["llama"], BUCKETS, f"--save-interval 3 --save {tmp_path}")
    shutil.rmtree(tmp_path / "iter_0000006")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("3")
    (tmp_path / "latest_train_state.pt").unlink()
    view = ckptfs.mount(tmp_path, vocab=VOCAB, **LOCAL)
    assert_resumes(resumed(megatron, 1, view), want, 1e-6)


def test_state_in_an_inferred_order_is_still_checked(ckptfs, megatron, tmp_path):
    flags = f"--te-keys --ddp-bucket-size 9000000 --exit-interval 1 --save {tmp_path}"
    megatron.losses(1, FLAGS["llama"], BUCKETS, flags)
    with pytest.raises(OSError, match="Input/output"):
        (ckptfs.mount(tmp_path, vocab=VOCAB, **KEEP) / "iter_0000001/__0_0.distcp").read_bytes()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """One file holds all of this run."""
    folder = tmp_path_factory.mktemp("plain")
    return folder, train_with_deepspeed(folder, 1)


def test_the_two_views_of_one_mount(ckptfs, megatron, plain):
    folder, want = plain
    views = ckptfs.mount(folder, vocab=job.VOCAB)
    name = "mp1-as=megatron-format=torch_dist-dialect=local"
    assert "release/.metadata" in listing(views / name)
    kept = views / f"{name}-optimizer=keep"
    assert (kept / "latest_checkpointed_iteration.txt").read_text() == "3"
    assert "release/.metadata" in listing(views / name)
    flags = printed_flags(ckptfs.run("inspect", folder, *ckptfs.options(**OF_DEEPSPEED)).stdout)
    assert_resumes(megatron.losses(1, flags, megatron_deepspeed_job.MEGATRON_FLAGS, f"--load {kept}"), want, 2e-5)


def test_the_bytes_of_a_converted_run_are_pinned(ckptfs, plain, tmp_path):
    replace_trained_values(shutil.copytree(plain[0], tmp_path / "run"))
    got = digest(ckptfs.export(tmp_path / "run", **OF_DEEPSPEED))
    assert got == DIGESTS["distributed views"][option_list(KEEP)], got


@needs_root
def test_the_command_in_the_manual(plain, tmp_path):
    (tmp_path / "checkpoints").symlink_to(plain[0])
    (command,) = commands_for("training.md", __file__)
    script = command.replace("50257", str(job.VOCAB)) + "ls /mnt/job/iter_0000003"
    assert "common.pt" in run_in_sandbox(script, tmp_path).split()


def groups(state):
    return state["optimizer"]["param_groups"]


def entries(state):
    return state["optimizer"]["state"]


def swap_decay(state):
    for group in groups(state):
        group["wd_mult"] = 1 - group["wd_mult"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: state.update(lr_scheduler={"last_epoch": 3}), "does not record Megatron-LM's schedule"),
        (lambda state: state["lr_scheduler"].update(lr_decay_tokens=500), "counts tokens"),
        (lambda state: delattr(state["args"], "consumed_train_samples"), "consumed_train_samples"),
        (lambda state: setattr(state["args"], "optimizer", "lamb"), "only Adam"),
        (lambda state: setattr(state["args"], "decoupled_weight_decay", False), "only AdamW"),
        (lambda state: groups(state)[1].update(lr_mult=0.5), "lr_mult=0.5"),
        (lambda state: groups(state)[1].update(eps=0.5), "eps=0.5"),
        (lambda state: groups(state)[0].update(maximize=True), "maximize"),
        (lambda state: groups(state)[0].update(decoupled_weight_decay=False), "decoupled_weight_decay"),
        (lambda state: groups(state)[0].pop("wd_mult"), "wd_mult"),
        (swap_decay, "has no weight decay"),
        (lambda state: entries(state)[2].update(step=torch.tensor(2.0)), "at step 2"),
        (lambda state: entries(state).pop(0), "has no exp_avg"),
        (lambda state: entries(state)[0].update(shadow=entries(state)[0]["exp_avg"]), "keeps shadow"),
        (lambda state: entries(state)[0].update(exp_avg_sq=torch.ones(3)), "optimizer=drop"),
    ],
)
def test_a_run_that_would_go_on_otherwise_is_refused(ckptfs, plain, tmp_path, change, words):
    path = shutil.copytree(plain[0], tmp_path / "run") / "global_step3/mp_rank_00_model_states.pt"
    state = load(path)
    change(state)
    torch.save(state, path)
    ckptfs.refuses(tmp_path / "run", words, "optimizer=", **OF_DEEPSPEED)


def test_plain_adam_in_run_config_is_refused(ckptfs, plain, tmp_path):
    tag = shutil.copytree(plain[0], tmp_path / "run") / "global_step3"
    (tag / "run_config.yaml").write_text("optimizer:\n  decoupled_weight_decay: false\n")
    ckptfs.refuses(tmp_path / "run", "only AdamW", **OF_DEEPSPEED)


def test_views_with_no_place_for_state_are_refused(ckptfs, plain, tmp_path):
    for target in "hf", "gguf", "deepspeed", "torchtitan":
        ckptfs.refuses(plain[0], f"as={target} writes no optimizer state", **KEEP | {"as": target})
    ckptfs.refuses(plain[0], "format=torch_dist", format="torch", **OF_DEEPSPEED)
    ckptfs.refuses(plain[0], "dtype=", "optimizer=drop", dtype="bf16", **OF_DEEPSPEED)
    ckptfs.refuses(save(tmp_path, "llama"), "has no optimizer state", **KEEP)
