"""Whether memory and the time per byte stay the same at ten times the size, with one reader and with many."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.measure import MIB, collect, settle, size_of, timed, watch_memory
from benchmarks.report import Figure, Row
from benchmarks.workspace import HEADS, Workspace

SAVED, MP, PARTS = 4, 8, 8
FACTOR = 10
VIEWS = {f"{SAVED} to {MP}": {}, f"{SAVED} to {MP} with int8": {"quant": "int8"}}


def read_part(path: Path, part: int) -> None:
    """Reads the zip directory first, as torch does, and keeps nothing."""
    size, buffer = path.stat().st_size, memoryview(bytearray(MIB))
    start, end = size * part // PARTS, size * (part + 1) // PARTS
    with path.open("rb", buffering=0) as file:
        os.pread(file.fileno(), 4096, size - 4096)
        file.seek(start)
        while start < end:
            start += file.readinto(buffer[: end - start])


def read_all(folder: Path, readers: int) -> None:
    with ThreadPoolExecutor(readers) as pool:
        parts = [pool.submit(read_part, path, part) for path in sorted(folder.iterdir()) for part in range(PARTS)]
    for part in parts:
        part.result()


def first_read(workspace: Workspace, readers: int, options: Mapping[str, str]) -> tuple[float, int]:
    """Seconds for each GB of the source, and the daemon's peak memory."""
    source = workspace.checkpoint(SAVED)
    read_all(source, readers=1)  # into the page cache
    settle()
    with workspace.ckptfs() as ckptfs:
        mounting, mount = timed(lambda: ckptfs.mount(source, mp=MP, heads=HEADS, **options))
        with watch_memory(mount.daemon.pid) as peak:
            reading, _ = timed(lambda: read_all(mount.path, readers))
        mount.kill()  # rather than wait for it to fill a cache that is thrown away
    return (mounting + reading) / size_of(source) * 1e9, peak.bytes


def measure(name: str, small: Workspace, readers: int, options: Mapping[str, str]) -> Row:
    large = replace(small, folder=small.folder / "large", gigabytes=FACTOR * small.gigabytes)

    def one_round() -> Iterator[tuple[str, float]]:
        yield from zip(("small", "small memory"), first_read(small, readers, options))
        yield from zip(("large", "large memory"), first_read(large, readers, options))

    samples = collect(small.rounds, one_round)
    low, high = f"{small.gigabytes:g} GB", f"{large.gigabytes:g} GB"
    return {
        "Work": name,
        f"Time at {low}": Figure(median(samples["small"]), " s/GB"),
        f"At {high} / at {low}": Figure(median(samples["large"]) / median(samples["small"]), at_most=1.2),
        f"Memory at {low}": Figure(max(samples["small memory"]) / MIB, " MiB", at_most=256),
        f"Memory at {high}": Figure(max(samples["large memory"]) / MIB, " MiB", at_most=256),
    }


def run(workspace: Workspace, only: str) -> list[Row]:
    crowds = {"1 reader": 1, f"{MP * PARTS} readers": MP * PARTS}
    rows = [(f"{view}, {crowd}", crowds[crowd], VIEWS[view]) for view in VIEWS for crowd in crowds]
    return [measure(name, workspace, readers, options) for name, readers, options in rows if only in name.lower()]
