"""Run a shell script as the administrator of a throw-away copy of this machine.

It has its own processes, its own loopback network and nothing else, its own /mnt and /run, and overlays on
/usr, /etc and /var. Whatever it starts, mounts or installs is gone when it ends. Other folders are the real ones.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.mounts import BINARY

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

ISOLATE = """
# The copy of the mount table would keep other tests' mounts, and so their daemons, alive.
umount --all --lazy --no-canonicalize --no-mtab --types fuse.ckptfs || true
mount -t tmpfs tmpfs /run
for folder in usr etc var; do
    layer=/run/layers/$folder
    mkdir -p $layer/{upper,work}
    mount -t overlay overlay /$folder -o lowerdir=/$folder,upperdir=$layer/upper,workdir=$layer/work
done
mount -t tmpfs tmpfs /mnt
mkdir /run/lock
mkdir -p /var/cache/ckptfs && mount -t tmpfs tmpfs /var/cache/ckptfs
: > /etc/fstab
rm -f /etc/dpkg/dpkg.cfg.d/* # a container image tells dpkg to leave out manuals
ip link set lo up
rm -f /var/lib/man-db/auto-update # indexing them all is slow
sudo() { "$@"; }
"""


def run_in_sandbox(script, folder, *, installed=True, timeout=240, **variables):
    """Runs it in `folder`, demands that every command succeeds, and returns its stdout.

    `python` and `torchrun` are those of the tests, and if `installed`, so is `ckptfs`. The folders in /mnt that it
    names are there, unless it makes them itself.
    """
    install = f"install '{BINARY}' /usr/local/bin/ckptfs" if installed else "rm -f /usr/{,local/}bin/ckptfs"
    points = " ".join(name for name in re.findall(r"/mnt/[\w-]+", script) if not re.search(f"mkdir.* {name}", script))
    isolate = ["unshare", "--mount", "--net", "--pid", "--kill-child", "--mount-proc"]
    path = f"{Path(sys.executable).parent}:/usr/local/bin:/usr/sbin:/usr/bin:{os.environ['PATH']}"
    with tempfile.NamedTemporaryFile("w", suffix=".sh") as file:
        file.write(f"{ISOLATE}\n{install}\nmkdir -p /mnt {points}\nset -x\n{script}\n")
        file.flush()
        result = subprocess.run(
            [*isolate, "bash", "-euo", "pipefail", file.name],
            cwd=folder,
            env=os.environ | {"PATH": path, "TMPDIR": "/run"} | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
    assert result.returncode == 0, f"{result.stdout[-3000:]}\n{result.stderr[-6000:]}"
    return result.stdout
