"""Installing as docs/install.md says, from a fresh clone, on a throw-away copy of the machine."""

import re
import subprocess

import pytest

from docs.samples import MODEL, make_samples
from support.docs import commands_for
from support.mounts import BINARY, REPOSITORY
from support.sandbox import needs_root, run_in_sandbox

FROM_SOURCE, AS_PACKAGE = commands_for("install.md", __file__)
QUICKLY = "-DCMAKE_BUILD_TYPE=None -DCKPTFS_CUDA=OFF -DBUILD_TESTING=OFF"
COMPLETION = REPOSITORY / "packaging/completion.bash"


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def check_installation(script, clone, folder, prefix):
    """Runs the script in the clone, hides that, and uses what was installed."""
    make_samples(folder, "checkpoints")
    use = f"""
        cd '{folder}'
        mount -t tmpfs tmpfs '{clone}'
        test "$(command -v ckptfs)" = {prefix}/bin/ckptfs
        test -s {prefix}/share/bash-completion/completions/ckptfs
        grep -q 'Apache License' {prefix}/share/doc/ckptfs/copyright
        man ckptfs > manual
        mount -t fuse.ckptfs checkpoints /mnt/mp4
        cp -r /mnt/mp4/global_step100 copy
    """
    run_in_sandbox(script + use, clone, installed=False)
    MODEL.assert_shards(folder / "copy", 4)
    assert "present a model checkpoint" in (folder / "manual").read_text()


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    clone = tmp_path_factory.mktemp("clone")
    output_of("git", "clone", "--quiet", "--depth=1", f"file://{REPOSITORY}", clone)
    run_in_sandbox(f"scripts/build {QUICKLY}", clone, installed=False)
    return clone


@needs_root
def test_from_source(clone, tmp_path):
    check_installation(FROM_SOURCE, clone, tmp_path, "/usr/local")


@needs_root
def test_as_a_package(clone, tmp_path):
    check_installation(AS_PACKAGE, clone, tmp_path, "/usr")
    (package,) = clone.glob("build/*.deb")
    depends = {word.split()[0] for word in output_of("dpkg-deb", "--field", package, "Depends").split(", ")}
    libraries = re.findall(r"NEEDED +(\S+)", output_of("objdump", "-p", clone / "build/ckptfs"))
    owners = output_of("dpkg-query", "--search", *(f"*/{library}" for library in libraries))
    assert "fuse3" in depends and len(libraries) >= 5
    for library in libraries:
        assert depends & set(re.findall(rf"(?m)^([^:]+):.*/{re.escape(library)}$", owners)), library


def complete(line):
    replaced = re.split("[ =]", line)[-1]
    script = '. "$1"; COMP_LINE=$2 COMP_POINT=${#2}; _ckptfs ckptfs "$3"; echo "${COMPREPLY[*]}"'
    return output_of("bash", "-c", script, "bash", COMPLETION, line, replaced).split()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ckptfs ver", ["verify"]),
        ("ckptfs inspect --j", ["--json"]),
        ("ckptfs cache ", ["show", "prune", "clear"]),
        ("ckptfs a b -o dtype=f", ["fp32", "fp16"]),
        ("ckptfs a b -o mp=4,he", ["4,heads="]),
        ("ckptfs verify ", []),
    ],
)
def test_completion(line, expected):
    assert complete(line) == expected


def test_manual_and_completion_know_every_command_and_option():
    manual = (REPOSITORY / "packaging/ckptfs.1.scd").read_text()
    commands = re.findall(r"(?m)^  ckptfs \[?([a-z]+)\]? ", output_of(BINARY, "--help"))
    assert sorted(commands) == sorted(complete("ckptfs "))
    for command in commands:
        flags = re.findall(r"(?m)^  -\w, (--\w+)", output_of(BINARY, command, "--help"))
        assert {*flags, "--help"} == set(complete(f"ckptfs {command} -"))
        assert all(f"*{word}*" in manual for word in [command, *flags])
    options = set(re.findall(r"\b([a-z_]+)=", output_of(BINARY, "mount", "--help")))
    assert options <= {word.split("=")[0] for word in complete("ckptfs a b -o ")}
    assert all(f"*{option}*=" in manual for option in options)
