"""Cold reads of a view that is several times larger than the page cache. The readers keep nothing."""

import mmap
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from benchmarks import convert, loads, mapped
from benchmarks.measure import MIB, collect, evict, in_new_process, size_of, storage_bytes, timed
from benchmarks.report import Figure, Row
from benchmarks.workspace import HEADS, Workspace

MEMORY_BYTES = 300 * MIB
CGROUPS = Path("/sys/fs/cgroup")


@contextmanager
def limited_group() -> Iterator[Path]:
    """A new control group, whose limit covers the page cache too."""
    entries = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    first_version = next((path for _, controllers, path in entries if controllers == "memory"), None)
    group = (Path(f"{CGROUPS}/memory{first_version}") if first_version else CGROUPS) / f"ckptfs-bench-{os.getpid()}"
    try:
        group.mkdir()
    except OSError as error:
        raise SystemExit(f"bench: the suite `overflow` needs root, to limit memory: {error}") from None
    try:
        (group / ("memory.limit_in_bytes" if first_version else "memory.max")).write_text(str(MEMORY_BYTES))
        yield group
    finally:
        group.rmdir()


def read_archives(folder: Path) -> None:
    """In torch's order: the directory, then the records."""
    buffer = bytearray(4 * MIB)
    for path in sorted(folder.glob("*.pt")):
        with path.open("rb", buffering=0) as file:
            file.seek(-mmap.PAGESIZE, os.SEEK_END)
            file.read()
            file.seek(0)
            while file.readinto(buffer):
                pass


def touch_mappings(folder: Path) -> None:
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as view:
            bytes(view[:: mmap.PAGESIZE])


def measure(
    workspace: Workspace, source: Path, real: Path, options: Mapping[str, object], read: Callable[[Path], None]
) -> Row:
    def limited_round(group: Path) -> list[tuple[str, float]]:
        (group / "cgroup.procs").write_text(str(os.getpid()))
        evict(real)
        from_real, _ = timed(lambda: read(real))
        evict(real)
        evict(source)
        with workspace.ckptfs() as ckptfs:
            mounting, mount = timed(lambda: ckptfs.mount(source, **options))
            reading, _ = timed(lambda: read(mount.path))
            return [("real", from_real), ("view", mounting + reading), ("fetched", storage_bytes(mount.daemon.pid))]

    with limited_group() as group:
        samples = collect(workspace.rounds, lambda: in_new_process(lambda: limited_round(group)))
    return {
        "Real files": Figure(median(samples["real"]), " s"),
        "ckptfs": Figure(median(samples["view"]), " s"),
        "Fetched / source": Figure(max(samples["fetched"]) / size_of(source)),
    }


def measure_merge(workspace: Workspace) -> Row:
    case = loads.CASES[0]
    options = {"mp": case.mp, "heads": HEADS}
    return measure(workspace, case.source(workspace), workspace.checkpoint(case.mp), options, read_archives)


def measure_mapped(workspace: Workspace) -> Row:
    return measure(workspace, *mapped.LLAMA.prepare(workspace), convert.AS_HF, touch_mappings)


ROWS = {"Merge 4 to 1, in 300 MiB": measure_merge, "Llama as=hf, mapped, in 300 MiB": measure_mapped}


def run(workspace: Workspace, only: str) -> list[Row]:
    return [{"Work": name} | how(workspace) for name, how in ROWS.items() if only in name.lower()]
