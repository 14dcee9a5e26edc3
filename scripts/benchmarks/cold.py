"""First loads with nothing in the page cache: from the disk, and from storage that is slow to answer."""

import os
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from benchmarks.loads import CASES, Case
from benchmarks.measure import collect, evict, size_of, storage_bytes, timed
from benchmarks.report import Figure, Row
from benchmarks.workspace import HEADS, Workspace
from support.mirror import Mirror
from support.mounts import BINARY

LATENCY_MS = 2
START_UP_SECONDS = 2  # about what importing torch takes

Round = Callable[[Case, Workspace], Iterator[tuple[str, float]]]


def first_load(case: Case, workspace: Workspace, source: Path) -> tuple[float, int]:
    """The seconds, and the bytes that the daemon had read from disks."""
    with workspace.ckptfs() as ckptfs:
        mounting, mount = timed(lambda: ckptfs.mount(source, mp=case.mp, heads=HEADS, **case.options))
        return mounting + case.load_files(mount), storage_bytes(mount.daemon.pid)


def load_under_run(case: Case, workspace: Workspace, source: Path) -> float:
    """As rank 0 of a job under `ckptfs run`, without the time that the job takes to start."""
    with workspace.ckptfs() as ckptfs:
        options = ckptfs.options(mp=case.mp, heads=HEADS)
        command = [BINARY, "run", source, *options, "--", "sh", "-c", "echo {}; cat"]
        rank = os.environ | {"RANK": "0", "WORLD_SIZE": "2"}
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, env=rank
        ) as job:
            mounting, point = timed(lambda: job.stdout and job.stdout.readline().strip())
            time.sleep(START_UP_SECONDS)
            return mounting + case.load_files(Path(str(point)))


def from_disk(case: Case, workspace: Workspace) -> Iterator[tuple[str, float]]:
    real, source = workspace.checkpoint(case.mp), case.source(workspace)
    evict(real)
    yield "real", case.load_files(real)
    evict(source)
    yield from zip(("first", "fetched"), first_load(case, workspace, source))
    if case.mp == 1:
        evict(source)
        yield "run", load_under_run(case, workspace, source)


def from_afar(case: Case, workspace: Workspace) -> Iterator[tuple[str, float]]:
    with workspace.scratch() as scratch, Mirror(workspace.checkpoint(case.mp), scratch, LATENCY_MS) as real:
        yield "real", case.load_files(real)
    with workspace.scratch() as scratch, Mirror(case.source(workspace), scratch, LATENCY_MS) as source:
        yield "first", first_load(case, workspace, source.path)[0]
        yield "fetched", source.counts()["bytes"]


def measure(name: str, case: Case, one_round: Round, workspace: Workspace) -> Row:
    samples = collect(workspace.rounds, lambda: one_round(case, workspace))
    real = median(samples["real"])
    row: Row = {
        "Work": name,
        "Real files": Figure(real, " s"),
        "Cold / real": Figure(median(samples["first"]) / real, at_most=1.3),
        "Fetched / source": Figure(max(samples["fetched"]) / size_of(case.source(workspace)), at_most=1.01),
    }
    if "run" in samples:
        row["Under `ckptfs run` / real"] = Figure(median(samples["run"]) / real)
    return row


def run(workspace: Workspace, only: str) -> list[Row]:
    storages = {"cold disk": from_disk, f"{LATENCY_MS} ms a read": from_afar}
    rows = [(f"{case.name}, {storage}", case, how) for storage, how in storages.items() for case in CASES[:2]]
    return [measure(name, case, how, workspace) for name, case, how in rows if only in name.lower()]
