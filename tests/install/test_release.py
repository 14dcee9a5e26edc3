"""The Debian package and the tarball, unpacked by an ordinary user on a machine that has no checkout."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from fs.machine import NOBODY, as_user, needs_root, private_machine
from jobs.launch import JOB_OPTIONS, distance, launch
from support.conda import conda_prefix
from support.docs import commands_for
from support.models import Gpt
from support.mounts import BINARY, REPOSITORY, option_list

pytestmark = [needs_root, pytest.mark.skipif(os.uname().machine != "x86_64", reason="needs x86-64")]
USER = as_user(NOBODY)
MODEL = Gpt(layers=1)
BUILD_TARBALL, USE_TARBALL = commands_for("install.md", __file__)


@pytest.fixture(scope="module")
def tarball():
    return Path(subprocess.check_output(["sh", "-ec", BUILD_TARBALL], cwd=REPOSITORY, text=True).strip())


@pytest.fixture
def machine():
    with private_machine() as machine:
        machine.binary.unlink()
        shutil.chown(machine.home, NOBODY)
        for folder in (REPOSITORY, conda_prefix("tarball")):
            machine.run("mount", "-t", "tmpfs", "tmpfs", folder)
        yield machine


@pytest.fixture
def from_tarball(machine, tarball):
    shutil.copy(tarball, machine.home)
    machine.shell(USER, f"tar xf {tarball.name}; mv {tarball.name.removesuffix('.tar.gz')} 'moved here'")
    return machine.home / "moved here/bin/ckptfs"


@pytest.fixture
def from_package(machine, tmp_path):
    subprocess.run(["cpack", "--config", BINARY.with_name("CPackConfig.cmake"), "-B", tmp_path], check=True)
    (package,) = tmp_path.glob("*.deb")
    machine.run(*USER, "dpkg-deb", "--extract", shutil.copy(package, machine.home), "unpacked")
    return machine.home / "unpacked/usr/bin/ckptfs"


@pytest.fixture(scope="module")
def stopped_job(tmp_path_factory):
    """A ZeRO-1 job's checkpoint from two tensor-parallel ranks, and the losses that it went on to have."""
    folder = tmp_path_factory.mktemp("job")
    return folder, launch(2, tp=2, zero=1, steps=6, save=folder, save_after=3)[3:]


def assert_reshards(machine, *program):
    """Casting makes the cache hash, so that OpenSSL runs too."""
    MODEL.save(machine.home / "src", 2)
    machine.run(*USER, *program, "run", "src", "-o", "mp=3,cache=off", "--", "cp", "-r", "{}", "copy")
    MODEL.assert_shards(machine.home / "copy", 3)
    machine.run(*USER, *program, "warm", "src", "-o", "mp=1,dtype=bf16,cache_dir=cache")
    assert list(machine.home.glob(f"cache/*/{'?' * 64}"))


@pytest.fixture(autouse=True)
def temporary_folder(machine, monkeypatch):
    """`ckptfs run` then mounts where Machine.mounts() looks."""
    monkeypatch.setenv("TMPDIR", str(machine.home))


@pytest.mark.parametrize("release", ["from_package", "from_tarball"])
def test_a_job_resumes_at_another_size(machine, stopped_job, release, request):
    program = request.getfixturevalue(release)
    saved, uninterrupted = stopped_job
    shutil.copytree(saved, machine.home / "src")
    machine.run("chown", "-R", NOBODY, "src")
    point = machine.folder("mnt", owner=NOBODY)
    (machine.home / "fuse.conf").write_text("user_allow_other\n")  # the job is forked from this process
    machine.run("mount", "--bind", "fuse.conf", "/etc/fuse.conf")

    machine.run(*USER, program, "src", point, "-o", f"mp=1,dp=2,cache=off,allow_other,{option_list(JOB_OPTIONS)}")
    assert f"user_id={NOBODY}" in machine.mounts()[point]
    assert distance(launch(2, tp=1, zero=1, steps=3, load=machine.inside(point)), uninterrupted) < 1e-5


def test_the_tarball_works_as_the_manual_says(machine, tarball):
    shutil.copy(tarball, machine.home)
    MODEL.save_tag(machine.home / "checkpoints", 2)
    listed = machine.shell([*USER, "env", f"HOME={machine.home}", "XDG_CACHE_HOME="], USE_TARBALL).stdout
    assert "mp_rank_03_model_states.pt" in listed and not machine.mounts()


def test_the_tarball_uses_its_own_libraries_and_has_their_licences(machine, from_tarball):
    root = from_tarball.parents[1]
    bundled = {path.name: path for path in (root / "lib").iterdir()}
    decoys = machine.folder("decoys")
    for library in bundled.values():
        shutil.copy(library, decoys)
    linked = machine.run(*USER, "env", f"LD_LIBRARY_PATH={decoys}", "ldd", from_tarball).stdout
    found = {name: Path(path).resolve() for name, path in re.findall(r"(\S+) => (.*) \(0x", linked)}
    glibc = {"libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1"}
    assert {name: path for name, path in found.items() if name not in glibc} == bundled
    assert "libfuse 3.18" in machine.run(*USER, from_tarball, "--version").stdout

    notice = (root / "share/doc/ckptfs/licenses/README").read_text()
    assert set(re.findall(r"(?m)^(lib\S+): ", notice)) == set(bundled)
    assert len(list(root.glob("share/doc/ckptfs/licenses/*/"))) == len(bundled)


def test_the_tarball_looks_in_no_folder_of_the_machine_that_built_it(from_tarball):
    for file in (from_tarball, *from_tarball.parents[1].glob("lib/*")):
        for folder in (conda_prefix("tarball"), REPOSITORY / "build-tarball"):
            assert bytes(folder) not in file.read_bytes(), file


def test_the_tarball_runs_on_the_oldest_glibc_that_the_manual_names(machine, from_tarball):
    (original,) = conda_prefix("tarball").glob("*/sysroot/lib64")
    glibc = shutil.copytree(original, machine.home / "glibc", ignore=shutil.ignore_patterns("*.a", "*/"))
    assert_reshards(machine, glibc / "ld-2.28.so", "--inhibit-cache", "--library-path", glibc, from_tarball)


def test_the_tarball_mounts_where_the_helper_is_named_as_in_fuse_2(machine, from_tarball):
    helpers = machine.folder("helpers")
    machine.run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", helpers)
    machine.run("cp", "--preserve=mode", shutil.which("fusermount3"), helpers / "fusermount")
    machine.run("mount", "--bind", "/dev/null", shutil.which("fusermount3"))
    assert_reshards(machine, "env", f"PATH={helpers}:/usr/bin:/bin", from_tarball)
    assert not machine.mounts()
