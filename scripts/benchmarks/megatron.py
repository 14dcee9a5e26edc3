"""Megatron-LM's own loader on format=torch_dist, beside the same files exported beforehand."""

from collections.abc import Iterator
from statistics import median
from typing import Any

from benchmarks import convert
from benchmarks.measure import MIB, collect, settle, timed, watch_memory
from benchmarks.report import Figure, Row
from benchmarks.workspace import LAYER_BYTES, Workspace
from support.megatron_lm import printed_flags, running_megatron

DISTRIBUTED = {"as": "megatron", "format": "torch_dist"}
LOAD = "Llama as torch_dist"


def measure(workspace: Workspace) -> Row:
    layers = max(1, round(workspace.gigabytes * 1e9 / LAYER_BYTES))
    source = workspace.saved("llama", lambda folder: convert.CASES[0].save(folder, layers))
    with workspace.ckptfs() as exporter, running_megatron(exporter.scratch / "megatron.log") as megatron:
        real = exporter.export(source, cache="off", **DISTRIBUTED)
        flags = printed_flags(exporter.run("inspect", source, *exporter.options(**DISTRIBUTED)).stdout)

        def load(folder: Any) -> float:
            settle()
            (line,) = megatron.run(
                "load", 1, flags, f"--no-initialization --exit-on-missing-checkpoint --load {folder}"
            )
            return float(line["seconds"])

        def one_round() -> Iterator[tuple[str, float]]:
            yield "real", load(real)
            with workspace.ckptfs() as ckptfs:
                mounting, mount = timed(lambda: ckptfs.mount(source, **DISTRIBUTED))
                with watch_memory(mount.daemon.pid) as peak:
                    yield "first", mounting + load(mount)
                    yield "again", load(mount)
                yield "memory", peak.bytes

        samples = collect(workspace.rounds, one_round)
    real_time, first, again = (median(samples[name]) for name in ("real", "first", "again"))
    return {
        "Work": LOAD,
        "Real files": Figure(real_time, " s"),
        "First / real": Figure(first / real_time, at_most=1.4),
        "Again / real": Figure(again / real_time, at_most=1.4),
        "Daemon's memory": Figure(max(samples["memory"]) / MIB, " MiB", at_most=256),
    }


def run(workspace: Workspace, only: str) -> list[Row]:
    return [measure(workspace)] if only in LOAD.lower() else []
