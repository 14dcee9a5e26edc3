"""ckptfs run."""

import json
import os
import select
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from zipfile import ZipFile

import pytest

from fs.machine import NOBODY, as_user, needs_root, private_machine
from layout.megatron_models import Job, Megatron
from optimizer import made_up
from support.models import Gpt, shard_name
from support.mounts import BINARY, PATIENCE, is_mounted

MODEL = Gpt(layers=1)
HOLD = ["sh", "-c", 'echo "$CKPTFS_DIR"; read -r _; cat {}/latest']


@pytest.fixture
def source(tmp_path):
    return MODEL.save_tag(tmp_path / "src", 2, tag="tag")


@pytest.fixture
def leases(tmp_path, monkeypatch):
    """The folder of mount points, which every test must leave empty."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    folder = tmp_path / f"ckptfs-{os.geteuid()}"
    yield folder
    assert not list(folder.glob("*"))


@pytest.fixture
def start(ckptfs, source, leases):
    def start(*program, env=None, cwd=None, launch=(BINARY,), **options):
        command = [*launch, "run", source, *ckptfs.options(**options), "--", *program]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return ckptfs.enter_context(
            subprocess.Popen(command, text=True, cwd=cwd, env=os.environ | (env or {}), **pipes)
        )

    return start


def point_of(run):
    return Path(run.stdout.readline().strip())


def finish(run):
    assert run.communicate("\n", PATIENCE)[0] == "tag" and run.returncode == 0


def daemons(source, runs=()):
    """The processes of `ckptfs run` on this source, other than those that the test started."""
    found = subprocess.run(["pgrep", "-f", f"^{BINARY} run {source} "], capture_output=True, check=False).stdout
    return sorted(set(map(int, found.split())) - {run.pid for run in runs})


@contextmanager
def awaiting_exit(pid):
    process = os.pidfd_open(pid)
    yield
    assert select.select([process], [], [], PATIENCE)[0]
    os.close(process)


def test_gives_the_folder_and_the_exit_status(start, source, leases, tmp_path):
    script = 'test "$1" = "--load=$CKPTFS_DIR,$CKPTFS_DIR" && cp -r "$CKPTFS_DIR/tag" "$2" && exit 7'
    assert start("sh", "-c", script, "sh", "--load={},{}", tmp_path / "copy", mp=3).wait(PATIENCE) == 7
    MODEL.assert_shards(tmp_path / "copy", 3)
    assert leases.stat().st_mode & 0o777 == 0o700 and not daemons(source)


def save_experts(folder):
    Megatron(names="te", layers=2, experts=6).save(folder, Job())
    return {"mp": 2, "pp": 2, "ep": 2}


def save_zero(folder):
    made_up.save(folder, made_up.Training().zero_files(1, 2))
    return {"mp": 2, "dp": 3, "heads": 12, "vocab": 90, "vocab_multiple": 4}


@pytest.mark.parametrize(
    ("save", "rank", "ranks", "own"),
    [
        (save_experts, 13, 16, ["mp_rank_01_001_000/model_optim_rng.pt"]),
        (save_experts, 2, 8, ["mp_rank_00_000_001/model_optim_rng.pt"]),
        (save_zero, 3, 6, [shard_name(1), "zero_pp_rank_1_mp_rank_01_optim_states.pt"]),
    ],
)
def test_the_crcs_of_a_ranks_files_are_found_before_it_reads(ckptfs, leases, tmp_path, save, rank, ranks, own):
    def bytes_read(point):
        return json.loads((point / ".ckptfs/stats.json").read_text())["source_bytes_read"]

    def list_records(point):
        for name in own:
            (path,) = point.rglob(name)
            assert ZipFile(path).namelist()
        return bytes_read(point)

    options = save(tmp_path / "saved") | {"cache": "off"}
    with ckptfs.mount(tmp_path / "saved", **options) as control:
        idle, needed = bytes_read(control.path), list_records(control.path)
    assert needed > idle

    command = [BINARY, "run", tmp_path / "saved", *ckptfs.options(**options), "--", "sh", "-c", "echo {}; cat"]
    launcher = os.environ | {"RANK": str(rank), "WORLD_SIZE": str(ranks)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=launcher) as run:
        point, deadline = point_of(run), time.monotonic() + PATIENCE
        while bytes_read(point) < needed * 0.9:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert list_records(point) == pytest.approx(needed, rel=0.1)


def test_failures(start, source):
    assert start("no-such-program").wait(PATIENCE) == 127
    assert start(source / "latest").wait(PATIENCE) == 126
    refused = start("echo", "ran", mp=5, heads=12)
    output, messages = refused.communicate(timeout=PATIENCE)
    assert (refused.returncode, output) == (1, "") and "mp=5" in messages
    assert "mp=5 does not divide" in start("ls", "{}/mp5", heads=12).communicate(timeout=PATIENCE)[1]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1])
def test_passes_on_signals(start, number):
    script = f'trap "cat {{}}/latest; exit 9" {int(number)}; echo; while :; do sleep 0.01; done'
    handler = start("env", "--default-signal", "sh", "-c", script, mp=1)
    victim = start("env", "--default-signal", *HOLD, mp=1)
    for run in (handler, victim):
        run.stdout.readline()
        run.send_signal(number)
    assert (handler.wait(PATIENCE), handler.stdout.read(), victim.wait(PATIENCE)) == (9, "tag", -number)


def test_equal_calls_share_a_daemon_that_outlasts_the_first(start, source):
    runs = [start(*HOLD, mp=4) for _ in range(6)]
    (point,) = {point_of(run) for run in runs}
    assert len(daemons(source, runs)) == 1
    for other in (start(*HOLD, mp=2), start(*HOLD, mp=4, env={"SLURM_JOB_ID": "7"})):
        assert point_of(other) != point
        finish(other)
    for run in runs:
        assert is_mounted(point)
        finish(run)
    assert not is_mounted(point) and not daemons(source)


def test_a_job_gets_the_rules_as_they_are_when_it_starts(start, tmp_path):
    rules, runs, points = tmp_path / "rules.json", [], []
    for version in 2, 0, 0:
        rules.write_text(json.dumps({"facts": {"version": version}}))
        runs.append(start(*HOLD, mp=1, rules=rules))
        points.append(point_of(runs[-1]))
    assert points[0] != points[1] == points[2]
    MODEL.assert_shards(points[1] / "tag", 1)
    for run in runs:
        finish(run)


def test_calls_that_differ_in_anything_else_do_not_share(start, source, tmp_path):
    config = {"model_type": "gpt2", "n_layer": 1, "n_embd": 48, "n_head": 12, "vocab_size": 96, "n_positions": 8}
    for folder in tmp_path / "a", tmp_path / "b":
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
    calls = [{}, {"ignore": "x"}, {"ignore": "y"}, {"strict": "off"}, {"launch": [shutil.copy(BINARY, tmp_path)]}]
    calls += [{"config": "config.json", "cwd": tmp_path / folder} for folder in "ab"]
    runs = [start(*HOLD, mp=1, **call) for call in calls]
    points = {point_of(run) for run in runs}
    shutil.copytree(source.rename(tmp_path / "former"), source)
    runs.append(start(*HOLD, mp=1))
    assert len(points | {point_of(runs[-1])}) == len(runs)
    for run in runs:
        finish(run)


def test_the_daemon_runs_on_the_cores_of_its_ranks_and_no_others(start, source):
    runs, granted = [], set()
    for core in sorted(os.sched_getaffinity(0))[:2]:
        granted.add(core)
        runs.append(start(*HOLD, mp=4, launch=["taskset", "-c", str(core), BINARY]))
        MODEL.assert_shards(point_of(runs[-1]) / "tag", 4)
        (daemon,) = daemons(source, runs)
        assert all(os.sched_getaffinity(int(thread)) == granted for thread in os.listdir(f"/proc/{daemon}/task"))
    for run in runs:
        finish(run)


@pytest.mark.parametrize("mib", [48, 64, 96, 128, 256])
def test_under_a_limit_on_the_address_space_it_works_or_names_the_limit(start, tmp_path, mib):
    readers = 'ls "$CKPTFS_DIR"/tag/* | xargs -P12 -n1 cp -t "$0"'
    run = start("sh", "-c", readers, tmp_path, mp=12, launch=["prlimit", f"--as={mib << 20}", BINARY])
    messages = run.communicate(timeout=PATIENCE)[1]
    if run.returncode and mib < 256:
        assert f"limited to {mib} MiB" in messages and "ulimit -v" in messages
    else:
        MODEL.assert_shards(tmp_path, 12)


def test_calls_that_come_and_go_never_find_it_unmounted(ckptfs, source, leases):
    one = f"{BINARY} run {source} {' '.join(ckptfs.options(mp=2))} -- cat {{}}/latest"
    loops = [subprocess.Popen(["sh", "-ec", "\n".join([one] * 10)], stdout=subprocess.PIPE) for _ in range(3)]
    assert [loop.communicate(timeout=PATIENCE)[0] for loop in loops] == [b"tag" * 10] * 3


def test_unmounts_even_if_killed(start, source):
    run = start(*HOLD, mp=2)
    point = point_of(run)
    (daemon,) = daemons(source, [run])
    with awaiting_exit(daemon):
        run.kill()
    assert run.stdout.read() == "" and not is_mounted(point)


def test_unmounts_under_a_file_that_is_still_open(start, source):
    run = start(*HOLD, mp=1)
    point = point_of(run)
    with open(point / "tag" / shard_name(0), "rb") as shard:
        finish(run)
        assert not is_mounted(point) and shard.read(2) == b"PK"


def test_replaces_a_daemon_that_was_killed(start, source):
    first = start(*HOLD, mp=2)
    point = point_of(first)
    (daemon,) = daemons(source, [first])
    with awaiting_exit(daemon):
        os.kill(daemon, signal.SIGKILL)
    second = start(*HOLD, mp=2)
    assert point_of(second) == point
    finish(second)
    finish(first)


def test_refuses_a_folder_that_others_can_enter(start, leases):
    leases.mkdir()
    leases.chmod(0o755)
    assert "only you can enter" in start("true").communicate(timeout=PATIENCE)[1]


@needs_root
def test_needs_no_root():
    with private_machine() as machine:
        MODEL.save_tag(machine.home / "src", 2, tag="tag")
        scratch = machine.folder("scratch", owner=NOBODY)
        run = ["env", f"TMPDIR={scratch}", machine.binary, "run", "src", "-o", "mp=1,cache=off", "--"]
        assert machine.run(*as_user(NOBODY), *run, "ls", "{}/tag").stdout.split() == [shard_name(0)]
        assert not machine.mounts() and not list(scratch.glob("*/*"))
