"""Export beside cp of the same bytes. Export puts its files on the disk; cp does that only with a sync."""

import subprocess
from collections.abc import Iterator
from statistics import median

from benchmarks.loads import CASES, Case
from benchmarks.measure import collect, settle, timed
from benchmarks.report import Figure, Row
from benchmarks.workspace import HEADS, Workspace


def one_round(case: Case, workspace: Workspace) -> Iterator[tuple[str, float]]:
    real, source = workspace.checkpoint(case.mp), case.source(workspace)
    with workspace.scratch() as copy:
        settle()
        copying, _ = timed(lambda: subprocess.run(["cp", "--reflink=never", *real.iterdir(), copy], check=True))
        syncing, _ = timed(lambda: subprocess.run(["sync", *copy.iterdir(), copy], check=True))
    yield "cp", copying
    yield "cp and sync", copying + syncing
    with workspace.ckptfs() as ckptfs:
        settle()
        yield "export", timed(lambda: ckptfs.export(source, mp=case.mp, heads=HEADS, **case.options))[0]


def measure(name: str, case: Case, workspace: Workspace) -> Row:
    samples = collect(workspace.rounds, lambda: one_round(case, workspace))
    export = median(samples["export"])
    return {
        "Work": name,
        "Time": Figure(export, " s"),
        "Export / cp": Figure(export / median(samples["cp"]), at_most=1.3),
        "Export / (cp and sync)": Figure(export / median(samples["cp and sync"]), at_most=1.3),
    }


def run(workspace: Workspace, only: str) -> list[Row]:
    rows = [(f"Export: {case.name.lower()}", case) for case in CASES[:2]]
    return [measure(name, case, workspace) for name, case in rows if only in name.lower()]
