"""First loads and a mount from network storage: 10 ms a read, with 1 MiB of read-ahead."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import convert, loads, mapped, metadata
from benchmarks.measure import collect, size_of, timed
from benchmarks.report import Figure, Row
from benchmarks.workspace import HEADS, Workspace
from support.mirror import Mirror

LATENCY_MS = 10
READ_AHEAD_KIB = 1024


@contextmanager
def from_afar(folder: Path, workspace: Workspace) -> Iterator[Any]:
    with workspace.scratch() as scratch, Mirror(folder, scratch, LATENCY_MS) as mirror:
        device = mirror.path.stat().st_dev
        try:
            Path(f"/sys/class/bdi/{os.major(device)}:{os.minor(device)}/read_ahead_kb").write_text(str(READ_AHEAD_KIB))
        except OSError as error:
            raise SystemExit(f"bench: the suite `remote` needs root, to set a mount's read-ahead: {error}") from None
        yield mirror


def measure_load(
    workspace: Workspace, source: Path, real: Path, options: Mapping[str, object], load: Callable[[Path], float]
) -> Row:
    def one_round() -> Iterator[tuple[str, float]]:
        with from_afar(real, workspace) as mirror:
            yield "real", load(mirror.path)
        with from_afar(source, workspace) as mirror:
            with workspace.ckptfs() as ckptfs:
                mounting, mount = timed(lambda: ckptfs.mount(mirror.path, **options))
                yield "first", mounting + load(mount.path)
            yield "fetched", mirror.counts()["bytes"]

    samples = collect(workspace.rounds, one_round)
    return {
        "Real files": Figure(median(samples["real"]), " s"),
        "First / real": Figure(median(samples["first"]) / median(samples["real"]), at_most=0.5),
        "Fetched / source": Figure(max(samples["fetched"]) / size_of(source), at_most=1.01),
    }


def measure_merge(workspace: Workspace) -> Row:
    case = loads.CASES[0]
    options = {"mp": case.mp, "heads": HEADS}
    return measure_load(workspace, case.source(workspace), workspace.checkpoint(case.mp), options, case.load_files)


def measure_mapped(workspace: Workspace) -> Row:
    return measure_load(workspace, *mapped.LLAMA.prepare(workspace), convert.AS_HF, mapped.seconds_to_copy)


def measure_mount(workspace: Workspace) -> Row:
    case = metadata.CASES[1]

    def seconds() -> float:
        with from_afar(case.source(workspace), workspace) as mirror, workspace.ckptfs() as ckptfs:
            return timed(lambda: ckptfs.mount(mirror.path, **case.options))[0]

    per_file = median(seconds() for _ in range(workspace.rounds)) / len(list(case.source(workspace).iterdir()))
    return {"Mount, for each 1,000 files": Figure(per_file * 1000, " s", at_most=4)}


ROWS = {
    f"Merge 4 to 1, {LATENCY_MS} ms a read": measure_merge,
    f"Llama as=hf, mapped, {LATENCY_MS} ms a read": measure_mapped,
    f"The 2.5 TB run, {LATENCY_MS} ms a read": measure_mount,
}


def run(workspace: Workspace, only: str) -> list[Row]:
    return [{"Work": name} | measure(workspace) for name, measure in ROWS.items() if only in name.lower()]
