"""torch.load through a mount, beside files converted beforehand and beside DeepSpeed's loader."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from deepspeed.utils import logger

from benchmarks.measure import MIB, collect, seconds_for_ranks, timed, watch_memory
from benchmarks.report import Figure, Row
from benchmarks.workspace import HEADS, Workspace
from support.judges import deepspeed_load
from support.models import shard_name
from support.trees import load

logger.setLevel(logging.ERROR)


@dataclass(frozen=True)
class Case:
    name: str
    saved: int
    mp: int
    first: float  # targets, as multiples of the time for real fp16 files
    again: float
    lead: float | None  # the target over DeepSpeed's loader; None where it cannot do the work
    options: Mapping[str, str] = field(default_factory=dict)

    def source(self, workspace: Workspace) -> Path:
        return workspace.checkpoint(self.saved)

    def load_real(self, workspace: Workspace) -> float:
        return self.load_files(workspace.checkpoint(self.mp))

    def load_files(self, folder: Any) -> float:
        return seconds_for_ranks(self.mp, lambda rank: load(folder / shard_name(rank)))

    def load_peer(self, workspace: Workspace) -> float:
        source, quantize = self.source(workspace), "quant" in self.options
        return seconds_for_ranks(self.mp, lambda rank: deepspeed_load(source, self.mp, rank, quantize=quantize))


CASES = [
    Case("Merge 4 to 1", saved=4, mp=1, first=1.35, again=1.2, lead=1.8),
    Case("Split 1 to 4", saved=1, mp=4, first=1.4, again=1.25, lead=6),
    Case("4 to 6", saved=4, mp=6, first=1.4, again=1.25, lead=None),
    Case("Merge 4 to 1 with int8", saved=4, mp=1, first=1.2, again=0.8, lead=5, options={"quant": "int8"}),
]


def one_round(case: Case, workspace: Workspace) -> Iterator[tuple[str, float]]:
    source = case.source(workspace)
    yield "real", case.load_real(workspace)
    with workspace.ckptfs() as ckptfs:
        mounting, mount = timed(lambda: ckptfs.mount(source, mp=case.mp, heads=HEADS, **case.options))
        with watch_memory(mount.daemon.pid) as peak:
            yield "first", mounting + case.load_files(mount)
            yield "again", case.load_files(mount)
        yield "memory", peak.bytes
    if case.lead is not None:
        yield "peer", case.load_peer(workspace)


def measure(case: Case, workspace: Workspace) -> Row:
    samples = collect(workspace.rounds, lambda: one_round(case, workspace))
    real, first, again = (median(samples[name]) for name in ("real", "first", "again"))
    row: Row = {
        "Work": case.name,
        "Real files": Figure(real, " s"),
        "First / real": Figure(first / real, at_most=case.first),
        "Again / real": Figure(again / real, at_most=case.again),
    }
    if case.lead is not None:
        peer = median(samples["peer"])
        row["DeepSpeed / real"] = Figure(peer / real)
        row["Lead over DeepSpeed"] = Figure(peer / first, "x", at_least=case.lead)
    return row | {"Daemon's memory": Figure(max(samples["memory"]) / MIB, " MiB", at_most=256)}


def run(workspace: Workspace, only: str) -> list[Row]:
    return [measure(case, workspace) for case in CASES if only in case.name.lower()]
