"""First loads with nothing in the page cache: from the disk, and from storage that is slow to answer."""

from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from benchmarks.loads import CASES, Case
from benchmarks.measure import collect, evict, size_of, storage_bytes, timed
from benchmarks.report import Figure, Row
from benchmarks.workspace import HEADS, Workspace
from support.mirror import Mirror

LATENCY_MS = 2

Round = Callable[[Case, Workspace], Iterator[tuple[str, float]]]


def first_load(case: Case, workspace: Workspace, source: Path) -> tuple[float, int]:
    """The seconds, and the bytes that the daemon had read from disks."""
    with workspace.ckptfs() as ckptfs:
        mounting, mount = timed(lambda: ckptfs.mount(source, mp=case.mp, heads=HEADS, **case.options))
        return mounting + case.load_files(mount), storage_bytes(mount.daemon.pid)


def from_disk(case: Case, workspace: Workspace) -> Iterator[tuple[str, float]]:
    real, source = workspace.checkpoint(case.mp), case.source(workspace)
    evict(real)
    yield "real", case.load_files(real)
    evict(source)
    yield from zip(("first", "fetched"), first_load(case, workspace, source))


def from_afar(case: Case, workspace: Workspace) -> Iterator[tuple[str, float]]:
    with workspace.scratch() as scratch, Mirror(workspace.checkpoint(case.mp), scratch, LATENCY_MS) as real:
        yield "real", case.load_files(real)
    with workspace.scratch() as scratch, Mirror(case.source(workspace), scratch, LATENCY_MS) as source:
        yield "first", first_load(case, workspace, source.path)[0]
        yield "fetched", source.counts()["bytes"]


def measure(name: str, case: Case, one_round: Round, workspace: Workspace) -> Row:
    samples = collect(workspace.rounds, lambda: one_round(case, workspace))
    real = median(samples["real"])
    return {
        "Work": name,
        "Real files": Figure(real, " s"),
        "Cold / real": Figure(median(samples["first"]) / real, at_most=1.3),
        "Fetched / source": Figure(max(samples["fetched"]) / size_of(case.source(workspace)), at_most=1.01),
    }


def run(workspace: Workspace, only: str) -> list[Row]:
    storages = {"cold disk": from_disk, f"{LATENCY_MS} ms a read": from_afar}
    rows = [(f"{case.name}, {storage}", case, how) for storage, how in storages.items() for case in CASES[:2]]
    return [measure(name, case, how, workspace) for name, case, how in rows if only in name.lower()]
