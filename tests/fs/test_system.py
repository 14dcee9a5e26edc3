"""ckptfs as an administrator and other users meet it."""

import os
import subprocess

import pytest

from fs.machine import ALICE, BOB, NOBODY, TEAM, as_user, needs_root, private_machine
from support.models import Gpt, shard_name
from support.mounts import BINARY, contents

pytestmark = needs_root
MODEL = Gpt(layers=1)
TAG = "global_step100"


@pytest.fixture
def machine():
    with private_machine() as machine:
        MODEL.save_tag(machine.home / "src", 2)
        yield machine


def mount(machine, options, user=(), status=0, point="mnt"):
    if not (machine.home / point).exists():
        machine.folder(point, owner=NOBODY if user else 0)
    return machine.run(*user, machine.binary, "src", point, "-o", f"cache=off,{options}", status=status)


def test_mount_helper_and_fstab_work_once_installed(machine):
    home = machine.home
    subprocess.run(["cmake", "--install", BINARY.parent, "--prefix", home / "usr"], check=True, capture_output=True)
    machine.run("mount", "--bind", home / "usr/bin", "/usr/local/bin")
    machine.run("mount", "-t", "tmpfs", "tmpfs", "/var/cache")

    point = machine.folder("mp4")
    machine.run("mount", "-t", "fuse.ckptfs", "src", point)
    MODEL.assert_shards(machine.inside(point) / TAG, 4)
    assert {"ro", "nosuid", "nodev", "allow_other", "default_permissions"} <= set(machine.mounts()[point])
    assert f"{home}/src on {point} type fuse.ckptfs" in machine.run("mount").stdout
    assert machine.run("df", "--output=source,fstype", point).stdout.split()[2:] == [f"{home}/src", "fuse.ckptfs"]

    point = machine.folder("mp6")  # the option outranks the name
    options = "mp=3,defaults,suid,dev,nofail,_netdev,x-systemd.automount"
    (home / "fstab").write_text(f"{home}/src {point} fuse.ckptfs {options} 0 0\n")
    for _ in range(2):
        machine.run("mount", "-a", "--fstab", home / "fstab")
    MODEL.assert_shards(machine.inside(point) / TAG, 3)
    assert {"nosuid", "nodev"} <= set(machine.mounts()[point])

    refusal = machine.run("mount", "-t", "fuse.ckptfs", "src", machine.folder("mp5"), "-o", "heads=12", status=1)
    assert "mp=5" in refusal.stderr


def test_detached_daemon_speaks_to_syslog(machine):
    mount(machine, "heads=12")
    with pytest.raises(OSError):
        os.stat(machine.inside(machine.home / "mnt/mp5"))
    while "mp=5" not in (message := machine.syslog.recv(4096).decode()):
        pass
    assert "ckptfs[" in message


@pytest.mark.parametrize("user", [(), as_user(NOBODY)], ids=["root", "user"])
def test_names_with_commas_and_spaces(machine, user):
    source = (machine.home / "src").rename(machine.home / "run 1,é,allow_root")
    point = machine.folder("a, b", owner=NOBODY)
    machine.run(*user, machine.binary, source, point, "-o", "cache=off,mp=1")
    assert f"{source} on {point} type fuse.ckptfs" in machine.run("mount").stdout
    assert machine.run(*user, "cat", point / "latest").stdout == TAG


def test_user_mounts_without_root(machine):
    user = as_user(NOBODY)
    out = machine.folder("out", owner=NOBODY)
    mount(machine, "mp=3,save=out", user)
    options = machine.mounts()[machine.home / "mnt"]
    assert {"nosuid", "nodev", f"user_id={NOBODY}"} <= set(options) and "allow_other" not in options
    machine.shell(user, f"cp -r mnt/{TAG} mnt/copy; printf copy > mnt/latest; rm -r mnt/{TAG}")
    MODEL.assert_shards(out / "copy", 3)
    assert machine.shell(user, "ls mnt").stdout.split() == ["copy", "latest"]
    assert "denied" in machine.shell(as_user(BOB), "ls mnt", status=2).stderr
    machine.run(*user, "fusermount3", "-u", "mnt")
    assert not machine.mounts()


def test_set_up_failures_name_their_cure(machine):
    user = as_user(NOBODY)
    powerless = ["setpriv", "--bounding-set=-sys_admin", "--inh-caps=-sys_admin"]
    machine.folder("roots")
    refusal = mount(machine, "mp=1", powerless, status=1, point="roots").stderr
    assert "mounting seems not to be permitted here" in refusal and "--cap-add SYS_ADMIN" in refusal
    assert "must be writable" in mount(machine, "mp=1", user, status=1, point="roots").stderr
    machine.run("mount", "--bind", "/dev/null", "/etc/fuse.conf")
    assert "user_allow_other in /etc/fuse.conf" in mount(machine, "allow_other", user, status=1).stderr
    machine.shell((), "mount --bind /dev/null $(command -v fusermount3)")
    assert "fusermount3 is not installed" in mount(machine, "mp=1", user, status=1).stderr
    machine.run("chmod", "600", machine.home / "dev/fuse")
    assert "may not open /dev/fuse" in mount(machine, "mp=1", user, status=1).stderr
    machine.run("rm", machine.home / "dev/fuse")
    assert "there is no /dev/fuse" in mount(machine, "mp=1", status=1).stderr
    assert not machine.mounts()


def test_others_read_what_they_could_read_in_the_source(machine):
    source = machine.home / "src"
    os.chown(source / TAG / shard_name(0), 0, TEAM)
    os.chown(source / TAG / shard_name(1), 0, TEAM)
    (source / TAG / shard_name(1)).chmod(0o640)
    mount(machine, "mp=1")
    shard = f"mnt/{TAG}/{shard_name(0)}"
    machine.shell(as_user(ALICE, TEAM), f"cat {shard} > /dev/null; getfattr -n user.ckptfs.sources {shard}")
    machine.shell(as_user(BOB), "cat mnt/latest mnt/.ckptfs/stats.json")
    for command in (f"cat {shard}", f"getfattr -n user.ckptfs.sources {shard}", "cat mnt/.ckptfs/errors"):
        assert "denied" in machine.shell(as_user(BOB), command, status=1).stderr


def test_an_open_save_folder_does_not_open_a_private_source(machine):
    os.chown(machine.home / "src", ALICE, ALICE)
    (machine.home / "src").chmod(0o700)
    machine.folder("out", mode=0o777)
    mount(machine, "mp=1,save=out")
    assert machine.shell(as_user(ALICE), "cat mnt/latest").stdout == TAG
    assert machine.shell(as_user(BOB), "touch mnt/mine; ls mnt").stdout.split() == ["mine"]
    for command in ("cat mnt/latest", f"cat mnt/{TAG}/{shard_name(0)}", "mv mnt/latest mnt/taken"):
        assert "denied" in machine.shell(as_user(BOB), command, status=1).stderr


def test_saved_files_belong_to_their_creators(machine):
    out = machine.folder("out", mode=0o1777)
    os.chown(machine.home / "src/latest", BOB, BOB)
    mount(machine, "mp=1,save=out")
    machine.shell((), f"mkdir mnt/team; chgrp {TEAM} mnt/team; chmod 2770 mnt/team")
    machine.shell(as_user(ALICE, TEAM), "umask 027; mkdir mnt/own; echo a > mnt/own/file; echo a > mnt/team/file")
    machine.shell(as_user(BOB), "echo more >> mnt/latest; chmod 4755 mnt/latest")

    def owner_and_mode(name):
        status = (out / name).stat()
        return status.st_uid, status.st_gid, status.st_mode & 0o7777

    assert owner_and_mode("own") == (ALICE, ALICE, 0o750)
    assert owner_and_mode("own/file") == (ALICE, ALICE, 0o640)
    assert owner_and_mode("team/file") == (ALICE, TEAM, 0o640)
    assert owner_and_mode("latest") == (BOB, BOB, 0o755)
    for command in ("cat mnt/own/file", "touch mnt/team/x", f"touch mnt/{TAG}/x", f"rm -f mnt/{TAG}/*"):
        assert "denied" in machine.shell(as_user(BOB), command, status=1).stderr
    MODEL.assert_shards(machine.inside(machine.home / "mnt") / TAG, 1)


def test_a_save_folder_that_root_makes_is_like_the_source(machine):
    machine.run("chown", "-R", f"{ALICE}:{TEAM}", "src")
    machine.run("chmod", "750", "src")
    mount(machine, "mp=1,save=out")
    machine.shell(as_user(ALICE), f"cp -r mnt/{TAG} mnt/next")
    made = (machine.home / "out").stat()
    assert (made.st_uid, made.st_gid, made.st_mode & 0o777) == (ALICE, TEAM, 0o750)


def test_an_export_leaves_out_a_closed_lost_and_found_and_no_other_folder(machine):
    out = machine.folder("out", owner=ALICE)
    closed = machine.folder("src/lost+found", mode=0o700)
    export = f"{machine.binary} export src out -o mp=4"
    assert "lost+found" in machine.shell(as_user(ALICE), export).stderr
    MODEL.assert_shards(out / TAG, 4)
    closed.rename(closed.with_name("global_step50"))
    assert "global_step50" in machine.shell(as_user(ALICE), export, status=1).stderr


def test_a_link_in_the_save_folder_gives_only_its_readers_rights(machine):
    private = machine.folder("private", mode=0o700)
    (private / "file").write_text("root's")
    machine.folder("out", owner=ALICE)
    mount(machine, "mp=1,save=out")
    alice = as_user(ALICE)
    machine.shell(alice, f"ln -s {private} mnt/folder; ln -s {private}/file mnt/file")
    for command in ("cat mnt/file", "touch mnt/folder/new", "chmod 666 mnt/file", "truncate -s0 mnt/file"):
        assert "denied" in machine.shell(alice, command, status=1).stderr
    assert os.listdir(private) == ["file"] and (private / "file").read_text() == "root's"


def test_full_disks_are_reported_and_lose_nothing(machine):
    small = machine.folder("small")
    machine.run("mount", "-t", "tmpfs", "-o", "size=32k", "tmpfs", small)
    refusal = machine.run(machine.binary, "export", "src", "small", "-o", "mp=4", status=1)
    assert "the export needs" in refusal.stderr and not os.listdir(machine.inside(small))

    mount(machine, "mp=4,save=small")
    for command in (f"chmod 600 mnt/{TAG}/{shard_name(0)}", "head -c 64k /dev/urandom > mnt/large"):
        assert "No space left" in machine.shell((), command, status=1).stderr
    MODEL.assert_shards(machine.inside(machine.home / "mnt") / TAG, 4)
    assert sorted(os.listdir(machine.inside(small))) == [TAG, "large"]


@pytest.mark.parametrize("scarce", ["blocks", "inodes"])
def test_a_disk_that_fills_during_an_export_leaves_only_whole_files(ckptfs, machine, scarce):
    source = machine.home / "src"
    for number in range(32):  # each takes a whole block, which the check of free space does not foresee
        (source / f"{number}.txt").write_text(str(number))
    expected = contents(ckptfs.mount(source, mp=4))
    room = {"blocks": f"size={sum(map(len, expected.values())) + 16384}", "inodes": "nr_inodes=20"}[scarce]
    small = machine.folder("small")
    machine.run("mount", "-t", "tmpfs", "-o", room, "tmpfs", small)

    export = [machine.binary, "export", "src", "small", "-o", "mp=4,cache=off"]
    complaint = machine.run(*export, status=1).stderr.splitlines()[-1]
    assert "No space left" in complaint and any(name in complaint for name in expected)
    left = contents(machine.inside(small))
    assert left and left.items() < expected.items() and "latest" not in left

    machine.run("mount", "-o", "remount,size=16m,nr_inodes=1000", small)
    machine.run(*export)
    assert contents(machine.inside(small)) == expected
