"""ckptfs export: the view as real files."""

import fcntl
import os
import pty
import resource
import signal
import subprocess
import sys

import pytest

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
