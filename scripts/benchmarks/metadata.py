"""What costs time before any data: starting, mounting, one rank's first byte, and a listing with sizes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks import sparse
from benchmarks.measure import MIB, anonymous_bytes, collect, size_of, timed
from benchmarks.report import Figure, Row
from benchmarks.workspace import Workspace
from support.models import shard_name


@dataclass(frozen=True)
class Case:
    name: str
    files: Callable[[], sparse.Files]
    options: Mapping[str, int]
    one_file: str
    mount_ms: float | None = None  # targets
    listed_seconds: float | None = None

    def source(self, workspace: Workspace) -> Path:
        return workspace.saved(self.files.__name__, lambda folder: sparse.save(folder, self.files()))


CASES = [
    Case("13 GB, mp=4 to 8", sparse.tensor_parallel_run, {"mp": 8, "heads": 32}, shard_name(5), listed_seconds=0.5),
    Case(
        "2.5 TB, mp=8 pp=12 dp=16 to mp=4 pp=16 dp=24",
        sparse.pipeline_run,
        {"mp": 4, "pp": 16, "dp": 24},
        "zero_pp_rank_7_mp_rank_21_optim_states.pt",
        mount_ms=2000,
    ),
]


def first_byte(path: Path) -> bytes:
    with path.open("rb", buffering=0) as file:
        return file.read(1)


def one_round(case: Case, workspace: Workspace, source: Path) -> Iterator[tuple[str, float]]:
    with workspace.ckptfs() as ckptfs:
        mounting, mount = timed(lambda: ckptfs.mount(source, **case.options))
        reading, _ = timed(lambda: first_byte(mount / case.one_file))
        listing, _ = timed(lambda: size_of(mount.path))
        yield from {"mount": mounting, "byte": reading, "all": mounting + reading + listing}.items()
        yield "memory", anonymous_bytes(mount.daemon.pid)


def measure(case: Case, workspace: Workspace) -> Row:
    source = case.source(workspace)
    samples = collect(workspace.rounds, lambda: one_round(case, workspace, source))
    return {
        "Work": case.name,
        "Source files": str(len(list(source.iterdir()))),
        "Start": Figure(median(samples["mount"]) * 1000, " ms", at_most=case.mount_ms),
        "One rank's first byte": Figure(median(samples["byte"]) * 1000, " ms"),
        "Both, and `ls -l`": Figure(median(samples["all"]), " s", at_most=case.listed_seconds),
        "Daemon's memory": Figure(max(samples["memory"]) / MIB, " MiB", at_most=256),
    }


def measure_version(name: str, workspace: Workspace) -> Row:
    with workspace.ckptfs() as ckptfs:
        seconds = [timed(lambda: ckptfs.run("--version"))[0] for _ in range(10 * workspace.rounds)]
    return {"Work": name, "Start": Figure(median(seconds) * 1000, " ms", at_most=10)}


def run(workspace: Workspace, only: str) -> list[Row]:
    rows = [measure(case, workspace) for case in CASES if only in case.name.lower()]
    return rows + [measure_version(name, workspace) for name in ["`ckptfs --version`"] if only in name]
