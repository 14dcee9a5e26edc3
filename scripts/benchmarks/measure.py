"""Clocks and gauges."""

import mmap
import multiprocessing
import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
MIB = 1 << 20
SETTLED_BYTES = 1280 * MIB


def in_new_process(work: Callable[[], T]) -> T:
    """Runs in a fork. This process never holds a large tensor, so each child starts with imports and a cold heap."""
    fork = multiprocessing.get_context("fork")
    receiver, sender = fork.Pipe(duplex=False)
    child = fork.Process(target=lambda: sender.send(work()))
    child.start()
    sender.close()
    try:
        result: T = receiver.recv()
    except EOFError:
        raise SystemExit("bench: a measured process failed") from None
    finally:
        child.join()
    return result


def timed(work: Callable[[], T]) -> tuple[float, T]:
    """The seconds and the result, which is kept so that freeing it is not counted."""
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def collect(rounds: int, one_round: Callable[[], Iterable[tuple[str, float]]]) -> dict[str, list[float]]:
    """The samples by name. A round runs each contender once, so that a slow spell of the machine falls on all."""
    samples = defaultdict(list)
    for _ in range(rounds):
        for name, value in one_round():
            samples[name].append(value)
    return samples


def settle() -> None:
    """Keeps two costs off the clock: write-back, and a hypervisor's refilling of memory that has lain free."""
    os.sync()
    # Heaps take small pages and the page cache large ones, which come from different free lists.
    with (
        mmap.mmap(-1, SETTLED_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE),
        mmap.mmap(-1, SETTLED_BYTES, flags=mmap.MAP_PRIVATE) as large,
    ):
        large.madvise(mmap.MADV_HUGEPAGE)
        large[:: 2 * MIB] = bytes(SETTLED_BYTES // (2 * MIB))


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def evict(folder: Path) -> None:
    """Drops a folder's files from the page cache."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def seconds_for_ranks(ranks: int, load: Callable[[int], object]) -> float:
    """Loads the ranks one after another, each in a new process, and adds up their times."""
    settle()

    def seconds_for(rank: int) -> float:
        return in_new_process(lambda: timed(lambda: load(rank))[0])

    return sum(map(seconds_for, range(ranks)))


def process_counter(pid: int, file: str, name: str) -> int:
    found = re.search(rf"^{name}:\s*(\d+)", Path(f"/proc/{pid}/{file}").read_text(), re.MULTILINE)
    if not found:
        raise SystemExit(f"bench: /proc/{pid}/{file} has no {name}; has the daemon died?")
    return int(found[1])


def anonymous_bytes(pid: int) -> int:
    return process_counter(pid, "status", "RssAnon") * 1024


def storage_bytes(pid: int) -> int:
    """What a process has had read from disks."""
    return process_counter(pid, "io", "read_bytes")


@dataclass
class Peak:
    bytes: int = 0


@contextmanager
def watch_memory(pid: int) -> Iterator[Peak]:
    """Samples a process's anonymous memory, since the kernel's own peak also counts mapped files."""
    peak, done = Peak(), threading.Event()

    def sample() -> None:
        while not done.wait(0.02):
            peak.bytes = max(peak.bytes, anonymous_bytes(pid))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield peak
    finally:
        done.set()
        sampler.join()
        peak.bytes = max(peak.bytes, anonymous_bytes(pid))
