"""Export beside cp of the same bytes. Export puts its files on the disk; cp does that only with a sync."""

import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.loads import CASES, Case
from benchmarks.measure import collect, settle, timed
from benchmarks.report import Figure, Row
from benchmarks.workspace import HEADS, Workspace

MEMORY = Path("/dev/shm")


def copy_and_export(case: Case, workspace: Workspace, place: Path) -> tuple[float, float, float]:
    """The seconds of cp, of a sync after it, and of export."""
    real, source = workspace.checkpoint(case.mp), case.source(workspace)
    with tempfile.TemporaryDirectory(dir=place) as copy:
        settle()
        copying, _ = timed(lambda: subprocess.run(["cp", "--reflink=never", *real.iterdir(), copy], check=True))
        syncing, _ = timed(lambda: subprocess.run(["sync", *Path(copy).iterdir(), copy], check=True))
    with tempfile.TemporaryDirectory(dir=place) as target, workspace.ckptfs() as ckptfs:
        options = ckptfs.options(mp=case.mp, heads=HEADS, **case.options)
        settle()
        return copying, syncing, timed(lambda: ckptfs.run("export", source, target, *options))[0]


def one_round(case: Case, workspace: Workspace) -> Iterator[tuple[str, float]]:
    copying, syncing, exporting = copy_and_export(case, workspace, workspace.folder)
    yield from {"cp": copying, "cp and sync": copying + syncing, "export": exporting}.items()
    copying, _, exporting = copy_and_export(case, workspace, MEMORY)
    yield from {"cp to memory": copying, "export to memory": exporting}.items()


def measure(name: str, case: Case, workspace: Workspace) -> Row:
    samples = collect(workspace.rounds, lambda: one_round(case, workspace))
    export = median(samples["export"])
    return {
        "Work": name,
        "Time": Figure(export, " s"),
        "Export / cp": Figure(export / median(samples["cp"]), at_most=1.3),
        "Export / (cp and sync)": Figure(export / median(samples["cp and sync"]), at_most=1.3),
        "Export / cp, both to tmpfs": Figure(
            median(samples["export to memory"]) / median(samples["cp to memory"]), at_most=1.3
        ),
    }


def run(workspace: Workspace, only: str) -> list[Row]:
    rows = [(f"Export: {case.name.lower()}", case) for case in CASES[:2]]
    return [measure(name, case, workspace) for name, case in rows if only in name.lower()]
