"""Calls, exit statuses, and the life of a daemon."""

import os
import signal
import subprocess

import pytest

from support.models import Gpt
from support.mounts import BINARY, PATIENCE, is_mounted

MODEL = Gpt(layers=1)


@pytest.fixture
def source(tmp_path):
    return MODEL.save(tmp_path / "src", 2)


@pytest.fixture
def point(tmp_path):
    path = tmp_path / "mnt"
    path.mkdir()
    yield path
    if is_mounted(path):
        subprocess.run(["fusermount3", "-uz", path], check=True)


@pytest.mark.parametrize("command", [[], ["mount"], ["run"], ["inspect"], ["verify"], ["export"], ["warm"], ["cache"]])
def test_help_has_an_example(ckptfs, command):
    result = ckptfs.run(*command, "--help")
    assert "Example:\n  ckptfs " in result.stdout and not result.stderr


def test_version_names_the_back_ends(ckptfs):
    lines = ckptfs.run("--version").stdout.splitlines()
    assert lines[0].startswith("ckptfs ") and lines[1].startswith("back ends: scalar")


def test_output_that_cannot_be_written_is_a_failure():
    with open("/dev/full", "w") as full:
        assert subprocess.run([BINARY, "--version"], stdout=full, stderr=subprocess.DEVNULL).returncode == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Example"),
        (["src"], "too few arguments"),
        (["src", "mnt", "more"], "too many: more"),
        (["src", ""], "empty"),
        (["src", "mnt", "--fast"], "unknown flag --fast"),
        (["src", "mnt", "-o"], "-o needs an argument"),
        (["src", "mnt", "-o", "dtpye=fp16"], "nearest known one is dtype="),
        (["src", "mnt", "-o", "mp=\x1b[0m"], r"mp=\x1b[0m"),
        (["src", "mnt", "-o", "save=out"], "save= needs one view"),
        (["src", "mp0"], "mp0: mp=0"),
        (["export", "src", "dst", "-o", "save=out"], "save= is for a mount"),
    ],
)
def test_wrong_calls_exit_with_2(ckptfs, tmp_path, point, arguments, words):
    (tmp_path / "mp0").mkdir()
    result = ckptfs.run(*arguments, status=2, cwd=tmp_path)
    assert words in result.stderr and not result.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nothing", "mnt"], "nothing"),
        (["src", "nowhere"], "nowhere does not exist"),
        (["src", "src/mp_rank_00_model_states.pt"], "not a folder"),
        (["src", "src"], "would cover the source"),
        (["src", "mnt", "-o", "mp=5,heads=12"], "mp=5"),
        (["src", "mnt", "-o", "device=cuda:999"], "cuda"),
        (["src", "mnt", "-o", "cache_dir=mnt/cache"], "would cover the cache folder"),
        (["src", "mnt", "-o", "mp=1,save=mnt"], "would cover the save folder"),
        (["src", "mnt", "-o", "mp=1,save=src"], "is the source itself"),
        (["src", "mnt", "-o", "mp=1,save=."], "holds the source"),
    ],
)
def test_refusals_reach_stderr_before_detaching(ckptfs, tmp_path, source, point, arguments, words):
    result = ckptfs.run(*ckptfs.options(), *arguments, status=1, cwd=tmp_path)
    assert words in result.stderr and not is_mounted(point)


def test_detaches_once_mounted_and_exits_once_unmounted(ckptfs, tmp_path, source, point):
    alive, held = os.pipe()  # the daemon inherits one end, and closes it by exiting
    ckptfs.run("src", "mnt", *ckptfs.options(mp=3), "-o", "save=out", cwd=tmp_path, pass_fds=[held])
    os.close(held)
    MODEL.assert_shards(point, 3)
    (point / "note").write_text("relative")
    assert (tmp_path / "out/note").read_text() == "relative"
    subprocess.run(["fusermount3", "-u", point], check=True)
    subprocess.run(["cat"], stdin=alive, timeout=PATIENCE, check=True)
    os.close(alive)


def test_a_signal_unmounts_even_when_busy(ckptfs, source):
    mount = ckptfs.mount(source, mp=1)
    held = os.open(mount, os.O_RDONLY)
    mount.daemon.send_signal(signal.SIGTERM)
    assert mount.daemon.wait(PATIENCE) == 0 and not is_mounted(mount)
    os.close(held)


def test_busy_and_dead_mount_points(ckptfs, source):
    mount = ckptfs.mount(source, mp=1)
    assert "is busy" in ckptfs.run(source, mount, status=1).stderr
    mount.daemon.kill()
    mount.daemon.wait()
    message = ckptfs.run(source, mount, status=1).stderr
    mount.kill()
    assert "dead mount" in message and "clear it with" in message


@pytest.mark.parametrize("topic", [[], ["export"]])
def test_help_is_a_command_too(ckptfs, topic):
    assert ckptfs.run("help", *topic).stdout == ckptfs.run(*topic, "--help").stdout


@pytest.mark.parametrize(
    ("words", "meant"), [(["exprot", "a", "b"], "export"), (["inspct", "a"], "inspect"), (["help", "verfy"], "verify")]
)
def test_a_mistyped_command_names_the_nearest(ckptfs, words, meant):
    assert f"the nearest is {meant}" in ckptfs.run(*words, status=2).stderr
