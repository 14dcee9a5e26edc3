"""A private mount namespace in which tests may play administrator and leave the real machine as it was."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from support.mounts import BINARY, PATIENCE

# Users and groups need no entry in /etc/passwd, except for fusermount3, which knows NOBODY.
ALICE, BOB, TEAM, NOBODY = 61001, 61002, 61003, 65534

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

PRIVATE_DEVICES = """
mkdir "$1" && mount -t tmpfs tmpfs "$1" && chmod 755 "$1" && cd "$1"
mknod -m 666 null c 1 3 && mknod -m 666 urandom c 1 9 && mknod -m 666 fuse c 10 229 && ln -s "$2" log
mount --bind "$1" /dev && mount -t tmpfs tmpfs /run
"""


def as_user(uid, *groups):
    """The words that run a command as this user."""
    membership = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", membership]


class Machine:
    """Has its own /dev/fuse, open to all, its own /run and its own syslog. `home` is a folder that all can enter."""

    def __init__(self, home, holder, syslog):
        self.home, self.holder, self.syslog = home, holder, syslog
        self.binary = Path(shutil.copy(BINARY, home))

    def run(self, *command, status=0, cwd=None):
        enter = ["nsenter", "--mount", f"--target={self.holder.pid}", "env", f"--chdir={cwd or self.home}"]
        result = subprocess.run([*enter, *map(str, command)], capture_output=True, text=True, timeout=PATIENCE)
        assert status in (None, result.returncode), f"exit status {result.returncode}: {result.stderr}"
        return result

    def shell(self, user, script, status=0):
        return self.run(*user, "sh", "-ec", script, status=status)

    def folder(self, name, owner=0, mode=0o755):
        path = self.home / name
        path.mkdir()
        os.chown(path, owner, owner)
        path.chmod(mode)
        return path

    def inside(self, path):
        """How this process reaches a path of the namespace."""
        return Path(f"/proc/{self.holder.pid}/root{path}")

    def mounts(self):
        """The ckptfs mounts below `home`, as {mount point: options}."""
        rows = [line.split() for line in Path(f"/proc/{self.holder.pid}/mounts").read_text().splitlines()]
        ours = [row for row in rows if row[2] == "fuse.ckptfs" and row[1].startswith(f"{self.home}/")]
        return {Path(row[1].replace(r"\040", " ")): row[3].split(",") for row in ours}

    def unmount_all(self):
        for point in self.mounts():
            self.run("umount", "--lazy", point)


@contextmanager
def private_machine():
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))).resolve()
        home.chmod(0o755)
        stack.callback(os.umask, os.umask(0o022))
        syslog = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        syslog.bind(str(home / "syslog"))
        syslog.settimeout(PATIENCE)

        # The copy of the mount table would keep other tests' mounts, and so their daemons, alive.
        script = "umount --all --lazy --no-canonicalize --no-mtab --types fuse.ckptfs; echo; exec cat"
        command = ["unshare", "--mount", "--propagation=private", "sh", "-c", script]
        holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdout.readline(), "cannot make a mount namespace"
        machine = Machine(home, holder, syslog)
        machine.run("sh", "-ec", PRIVATE_DEVICES, "sh", home / "dev", home / "syslog")
        stack.callback(machine.unmount_all)
        yield machine
