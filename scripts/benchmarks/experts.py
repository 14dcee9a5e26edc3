"""Mounts of a model with DeepSeek-V3's shapes, to Megatron-LM's formats and back."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import median

from benchmarks import deepseek
from benchmarks.measure import MIB, collect, process_counter, size_of, timed, watch_memory
from benchmarks.report import Figure, Row
from benchmarks.workspace import Workspace

MOUNTS: dict[str, Mapping[str, object]] = {
    "DeepSeek-V3 to `torch_dist`": {"as": "megatron", "format": "torch_dist"},
    "DeepSeek-V3 to per-rank files, ep=32": {"as": "megatron", "ep": 32},
    "DeepSeek-V3 from `torch_dist`, as=hf": {"as": "hf"},
}


def deepseek_source(workspace: Workspace, options: Mapping[str, object]) -> Path:
    def save_torch_dist(folder: Path) -> None:
        with workspace.ckptfs() as ckptfs:
            deepseek.save_torch_dist(ckptfs, source, folder)

    source = workspace.saved("deepseek", deepseek.save_for_transformers)
    return workspace.saved("deepseek-torch-dist", save_torch_dist) if options["as"] == "hf" else source


def measure(name: str, workspace: Workspace, options: Mapping[str, object]) -> Row:
    source = deepseek_source(workspace, options)

    def one_round() -> Iterator[tuple[str, float]]:
        with workspace.ckptfs() as ckptfs:
            mounting, mount = timed(lambda: ckptfs.mount(source, **options))
            yield "mount", mounting
            yield "peak", process_counter(mount.daemon.pid, "status", "VmHWM") * 1024
            with watch_memory(mount.daemon.pid) as peak:
                yield "listing", timed(lambda: size_of(mount.path))[0]
            yield "memory", peak.bytes

    samples = collect(workspace.rounds, one_round)
    return {
        "Work": name,
        "Mount": Figure(median(samples["mount"]), " s", at_most=5),
        "Its peak memory": Figure(max(samples["peak"]) / MIB, " MiB", at_most=256),
        "Then `ls -l`": Figure(median(samples["listing"]), " s"),
        "Daemon's memory": Figure(max(samples["memory"]) / MIB, " MiB", at_most=256),
    }


def run(workspace: Workspace, only: str) -> list[Row]:
    return [measure(name, workspace, view) for name, view in MOUNTS.items() if only in name.lower()]
