"""Reads and replaces tags for some minutes, and checks that the daemon's memory and descriptors stay flat.

From tests/: python -m reliability.soak MINUTES
"""

import itertools
import os
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from reliability.crowd import crowd, expected_files
from support.models import Gpt
from support.mounts import Ckptfs


def gauges(pid):
    """Anonymous memory in MiB, descriptors, and mappings."""
    memory = int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024
    return memory, len(os.listdir(f"/proc/{pid}/fd")), len(Path(f"/proc/{pid}/maps").read_text().splitlines())


def soak(ckptfs, minutes):
    """As a training run does, adds a tag each round and deletes an old one."""
    saved = Gpt(hidden=192).save(ckptfs.scratch / "saved", 2)
    expected = expected_files(ckptfs, saved)
    source = ckptfs.scratch / "source"
    shutil.copytree(saved, source / "step0")
    mount = ckptfs.mount(source, cache="all", cache_max="4M")
    end = time.monotonic() + 60 * minutes
    for step in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(1)):
        shutil.copytree(saved, source / f"step{step}")
        crowd(mount, {name.replace("/", f"/step{step}/"): data for name, data in expected.items()}, files=2, seed=step)
        shutil.rmtree(source / f"step{step - 1}")
        yield gauges(mount.daemon.pid)


def main():
    with tempfile.TemporaryDirectory() as scratch, Ckptfs(scratch) as ckptfs:
        samples = list(soak(ckptfs, float(sys.argv[1])))
    quarter = len(samples) // 4
    print(f"{len(samples)} rounds of 64 readers; medians of the second and the last quarter:")
    flat = True
    for name, values in zip(("anonymous MiB", "descriptors", "mappings"), zip(*samples, strict=True), strict=True):
        early, late = median(values[quarter : 2 * quarter]), median(values[-quarter:])
        print(f"  {name}: {early:.0f}, {late:.0f} (peak {max(values):.0f})")
        flat &= late <= 1.15 * early + 4
    return 0 if flat else 1


if __name__ == "__main__":
    sys.exit(main())
