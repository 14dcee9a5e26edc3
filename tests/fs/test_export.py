"""ckptfs export: the view as real files."""

import fcntl
import json
import os
import pty
import resource
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from convert.tiny import assert_logits, logits, opened, saved, tiny
from support.models import Gpt, shard_name
from support.mounts import BINARY, PATIENCE, contents, listing

MODEL = Gpt(layers=1)
TAG = "global_step100"


@pytest.fixture
def source(tmp_path):
    root = MODEL.save_tag(tmp_path / "src", 2)
    (root / "empty").touch()
    return root


@pytest.fixture
def export(ckptfs, source, tmp_path):
    def run(options="mp=4", *flags, **how):
        return ckptfs.run("export", source, tmp_path / "dst", *ckptfs.options(), "-o", options, *flags, **how)

    return run


@pytest.fixture
def target(tmp_path):
    return tmp_path / "dst"


def inodes(folder):
    return {name: (folder / name).stat().st_ino for name in listing(folder)}


def as_rank(rank, size=2):
    return {"env": os.environ | {"RANK": str(rank), "WORLD_SIZE": str(size)}}


def test_writes_the_bytes_of_the_mount_in_silence(ckptfs, source, export, target):
    Gpt(layers=1, hidden=576).save(source / "large", 2)  # several chunks a file
    (source / "logs").mkdir(mode=0o750)
    (source / "empty").chmod(0o600)
    result = export("mp=1")
    assert not result.stdout and "\r" not in result.stderr and "left" not in result.stderr
    assert contents(target) == contents(ckptfs.mount(source, mp=1))
    assert (target / "empty").stat().st_mode & 0o777 == 0o600 and (target / "logs").stat().st_mode & 0o007 == 0


def test_a_folder_named_like_a_view_is_that_view_even_inside_the_source(ckptfs, source):
    for _ in range(2):
        ckptfs.run("export", source, source / "mp3")
        MODEL.assert_shards(source / "mp3" / TAG, 3)
        assert sorted(os.listdir(source / "mp3")) == ["empty", TAG, "latest"]


@pytest.mark.parametrize(
    ("name", "options", "is_named"),
    [("mp4", "dtype=bf16", True), ("mp4", "mp=3", True), ("mp4", "mp=4,dtype=bf16", False), ("out", "mp=4", False)],
)
def test_a_name_that_an_option_cancels_is_a_doubt(ckptfs, source, tmp_path, name, options, is_named):
    folder = tmp_path / name
    ckptfs.run("export", source, folder, "-o", f"{options},strict=on", status=int(is_named))
    assert ("named like a view" in ckptfs.run("export", source, folder, "-o", options).stderr) == is_named
    mount = ckptfs.mount(source, at=tmp_path / "mnt" / name, **{options: True})
    assert ("named like a view" in mount.log()) == is_named


def test_refusals_write_nothing(ckptfs, source, export, target):
    assert "mp=5" in export("mp=5,heads=12", status=1).stderr
    assert not target.exists()
    assert "the source itself" in ckptfs.run("export", source, source, status=1).stderr
    (source / source.name).mkdir()
    assert "into its source" in ckptfs.run("export", source, source.parent, status=1).stderr


@pytest.mark.parametrize("options", ["mp=2", "mp=4,dtype=bf16", "mp=4,crc=off"])
def test_never_overwrites_another_export(export, target, options):
    export()
    (target / "empty").unlink()
    before = contents(target)
    assert "overwrites nothing" in export(options, status=1).stderr
    assert contents(target) == before


def test_never_writes_through_a_link(export, target, tmp_path):
    target.mkdir()
    (tmp_path / "elsewhere").mkdir()
    (target / TAG).symlink_to(tmp_path / "elsewhere")
    assert "overwrites nothing" in export(status=1).stderr
    assert not os.listdir(tmp_path / "elsewhere")


def test_killed_in_the_middle_of_a_file_it_resumes(ckptfs, source, export, target):
    Gpt(layers=1, hidden=192).save(source / "later", 2)
    expected = contents(ckptfs.mount(source, mp=4))

    def die_in_the_first_large_file():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    export(status=-signal.SIGXFSZ, preexec_fn=die_in_the_first_large_file)
    left = contents(target)
    whole = {name: inode for name, inode in inodes(target).items() if name in expected}
    assert whole and all(left[name] == expected[name] for name in whole)
    assert "latest" not in left

    draft = max(left.keys() - expected.keys())
    with open(target / draft) as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another export" in export(status=1).stderr
    export()
    assert contents(target) == expected
    assert whole.items() <= inodes(target).items()


@pytest.mark.parametrize(
    ("rank_variable", "size_variable"),
    [
        ("RANK", "WORLD_SIZE"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ],
)
def test_ranks_divide_the_files_and_the_last_writes_the_tracker(export, target, rank_variable, size_variable):
    for done, rank in enumerate((2, 0, 1), 1):
        assert not (target / "latest").exists()
        export("mp=6", env=os.environ | {rank_variable: str(rank), size_variable: "3"})
        assert len(os.listdir(target / TAG)) == 2 * done
    MODEL.assert_shards(target / TAG, 6)
    assert sorted(os.listdir(target)) == ["empty", TAG, "latest"]


def other_options(source):
    return "mp=4,qkv=interleaved"


def other_rules(source):
    (source.parent / "rules.json").write_text(json.dumps({"facts": {"version": 2}}))


def other_weights_with_the_same_times(source):
    times = {path: path.stat().st_mtime_ns for path in source.rglob("*")}
    Gpt(layers=1, seed=1).save_tag(source, 2)
    for path, time in times.items():
        os.utime(path, ns=(time, time))


@pytest.mark.parametrize("change", [other_options, other_rules, other_weights_with_the_same_times])
def test_a_rank_that_disagrees_adds_nothing(export, source, target, change):
    rules = source.parent / "rules.json"
    rules.write_text(json.dumps({"facts": {"version": 0}}))
    export(f"mp=4,rules={rules}", **as_rank(0))
    before = contents(target)
    assert "overwrites nothing" in export(change(source) or f"mp=4,rules={rules}", status=1, **as_rank(1)).stderr
    assert contents(target) == before


@pytest.mark.parametrize("epsilon", [1e-3, 2e-3], ids=["same", "other"])
def test_ranks_agree_on_what_config_holds_and_not_on_its_path(ckptfs, tmp_path, target, epsilon):
    source = saved(tiny("llama"), tmp_path / "hf")
    config = json.loads((source / "config.json").read_text())
    for rank, value in enumerate((1e-3, epsilon)):
        given = tmp_path / f"given{rank}.json"
        given.write_text(json.dumps(config | {"rms_norm_eps": value}))
        ckptfs.run("export", source, target, "-o", f"as=megatron,mp=2,config={given}", status=None, **as_rank(rank))
    assert (target / "latest_checkpointed_iteration.txt").exists() == (epsilon == 1e-3)


def test_ranks_that_read_copies_of_a_source_work_together(ckptfs, export, source, target, tmp_path):
    copy = shutil.copytree(source, tmp_path / "copy", copy_function=shutil.copy)
    export(**as_rank(0, 3))
    (receipt,) = target.glob(".ckptfs-*")
    with open(receipt.rename(receipt.with_suffix(".busy"))) as claim:
        fcntl.flock(claim, fcntl.LOCK_EX)
        ckptfs.run("export", copy, target, "-o", "mp=4", **as_rank(1, 3))
    receipt.with_suffix(".busy").rename(receipt)
    export(**as_rank(2, 3))
    assert contents(target) == contents(ckptfs.export(source, mp=4))


@pytest.mark.parametrize("where", ["src", "copy"])
def test_the_last_rank_compares_what_another_copy_gave(ckptfs, export, source, target, tmp_path, where):
    """Two sources differ only in the middle of a file, and rank 1 looks before rank 0 has written."""
    data = bytearray(1 << 20)
    (source / "data").write_bytes(data)
    times = (source / "data").stat()
    export(**as_rank(0))
    assert (target / "data").exists()
    target.rename(tmp_path / "first")
    shutil.copytree(source, tmp_path / "copy")
    data[len(data) // 2] = 1
    (tmp_path / where / "data").write_bytes(data)
    os.utime(tmp_path / where / "data", ns=(times.st_atime_ns, times.st_mtime_ns))
    second = ("export", tmp_path / where, target, "-o", "mp=4")
    ckptfs.run(*second, **as_rank(1))
    shutil.copytree(tmp_path / "first", target, dirs_exist_ok=True)
    assert "dst/data" in ckptfs.run(*second, status=1, **as_rank(1)).stderr
    assert not (target / "latest").exists()


def test_ranks_that_saw_different_steps_complete_only_once_they_agree(export, source, target):
    MODEL.save(source / "global_step200", 2)
    export(**as_rank(0))
    (source / "latest").write_text("global_step200")
    assert "rank 0 ran with another" in export(**as_rank(1)).stderr
    assert not (target / "latest").exists()
    export(**as_rank(0))
    assert sorted(os.listdir(target)) == ["empty", TAG, "global_step200", "latest"]


def test_a_rank_stops_while_one_that_disagrees_is_at_work(export, target):
    target.mkdir()
    with open(target / ".ckptfs-0123456789abcdef-0-of-2.busy", "w") as claim:
        fcntl.flock(claim, fcntl.LOCK_EX)
        assert "another source, step or options" in export(status=1, **as_rank(1)).stderr
        assert len(os.listdir(target)) == 1
    export()
    assert sorted(os.listdir(target)) == ["empty", TAG, "latest"]


@pytest.mark.parametrize(("options", "completes"), [("mp=4", True), ("mp=4,qkv=interleaved", False)])
def test_a_receipt_that_names_no_options_counts_once_its_files_are_compared(export, target, options, completes):
    export(**as_rank(0))
    (receipt,) = target.glob(".ckptfs-*")
    receipt.rename(target / ".ckptfs-0123456789abcdef-0-of-2")
    export(options, status=int(not completes), **as_rank(1))
    assert (target / "latest").exists() == completes


def test_a_rank_whose_old_receipt_covers_other_files_is_named(export, target):
    target.mkdir()
    (target / ".ckptfs-0123456789abcdef-0-of-2").touch()
    assert "rank 0 ran with another" in export(**as_rank(1)).stderr


def test_a_receipt_does_not_stand_for_files_that_are_gone(export, target):
    export(**as_rank(0))
    shutil.rmtree(target / TAG)
    export(**as_rank(1))
    assert not (target / "latest").exists()
    export(**as_rank(0))
    assert (target / "latest").exists()


def test_the_train_state_is_written_last(export, source, target):
    (source / TAG).rename(source / "iter_0000100")
    (source / "latest").unlink()
    torch.save({"step": torch.tensor(100)}, source / "latest_train_state.pt")
    for order in (0, 1), (1, 0):
        shutil.rmtree(target, ignore_errors=True)
        for rank in order:
            assert not (target / "latest_train_state.pt").exists()
            export(**as_rank(rank))
        assert (target / "latest_train_state.pt").exists()


@pytest.mark.parametrize(
    ("options", "stranger"),
    [
        ("as=megatron,mp=2,pp=2", "release/mp_rank_00/model_optim_rng.pt"),
        ("as=megatron", "latest_train_state.pt"),
        ("as=llama", "consolidated.01.pth"),
        ("as=hf", "pytorch_model.bin"),
        ("as=deepspeed", "release/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"),
    ],
)
def test_adds_no_shards_beside_another_checkpoints(ckptfs, tmp_path, target, options, stranger):
    command = ["export", saved(tiny("llama"), tmp_path / "hf"), target, "-o", options]
    (target / stranger).parent.mkdir(parents=True)
    (target / stranger).touch()
    (target / "notes.pt").touch()
    assert "part of another checkpoint" in ckptfs.run(*command, status=1).stderr
    assert listing(target) == sorted(["notes.pt", stranger])
    (target / stranger).unlink()
    shutil.rmtree(target / "release", ignore_errors=True)
    ckptfs.run(*command)


@pytest.mark.parametrize("size", [1, 2])
def test_a_converted_root_shares_its_newest_tags_bytes(ckptfs, tmp_path, target, size):
    model = tiny("llama")
    saved(model, tmp_path / "run/step1")
    (tmp_path / "run/latest").write_text("step1")
    for rank in [*range(size)] * 2:
        ckptfs.run("export", tmp_path / "run", target, "-o", "as=hf", **as_rank(rank, size))
    assert (target / "model.safetensors").samefile(target / "step1/model.safetensors")
    assert_logits(logits(opened(target)), logits(model))


def test_a_folder_that_exists_does_not_open_a_private_source(export, source, target):
    (target / TAG).mkdir(parents=True)
    for path, mode in {source: 0o755, source / TAG: 0o700, target: 0o755, target / TAG: 0o755}.items():
        path.chmod(mode)
    export(umask=0o022)
    assert {path.stat().st_mode & 0o777 for path in (target / TAG).iterdir()} == {0o600}
    assert (target / "latest").stat().st_mode == (source / "latest").stat().st_mode & ~0o022


def test_no_tracker_if_a_rank_refuses(export, target):
    export("mp=2,dtype=bf16")
    (target / "latest").unlink()
    (target / TAG / shard_name(0)).unlink()
    runs = [export("mp=2", status=None, env=os.environ | {"RANK": rank, "WORLD_SIZE": "2"}) for rank in "0101"]
    assert any(run.returncode for run in runs) and not (target / "latest").exists()


@pytest.mark.parametrize(
    ("flags", "variables"),
    [(["--alone"], {"RANK": "1", "WORLD_SIZE": "4"}), ([], {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"})],
    ids=["alone", "batch script"],
)
def test_one_process_writes_everything(export, target, flags, variables):
    export("mp=4", *flags, env=os.environ | variables)
    MODEL.assert_shards(target / TAG, 4)


def test_a_wrong_rank_is_a_wrong_call(export):
    assert "RANK=4" in export(status=2, env=os.environ | {"RANK": "4", "WORLD_SIZE": "4"}).stderr


def test_under_torchrun(source, target):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=3", "--no-python", BINARY, "export", source, target, "-omp=4"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 0 and result.stderr.count("it is the last") == 1, result.stderr
    MODEL.assert_shards(target / TAG, 4)
    assert sorted(os.listdir(target)) == ["empty", TAG, "latest"]


def test_shows_progress_on_a_terminal(source, target):
    screen, terminal = pty.openpty()
    subprocess.run([BINARY, "export", source, target, "-omp=4"], stderr=terminal, check=True, timeout=PATIENCE)
    os.write(terminal, b"$")
    shown = b""
    while not shown.endswith(b"$"):
        shown += os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert b"writing" in shown and b"/s" in shown and shown.endswith(b"left\r\x1b[K$")
