"""Clocks and gauges."""

import multiprocessing
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
MIB = 1 << 20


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


def seconds_for_ranks(ranks: int, load: Callable[[int], object]) -> float:
    """Loads the ranks one after another, each in a new process, and adds up their times."""
    os.sync()

    def seconds_for(rank: int) -> float:
        return in_new_process(lambda: timed(lambda: load(rank))[0])

    return sum(map(seconds_for, range(ranks)))


def anonymous_bytes(pid: int) -> int:
    found = re.search(r"RssAnon:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0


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
