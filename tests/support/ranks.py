"""Run a function on several gloo ranks.

The ranks are forked, so they start with this process's imports and a closure works as well as a
function. Import slow packages at the top of the test file, not in the ranks.
"""

import multiprocessing
import os
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from support.trees import load

PATIENCE = 240  # seconds


def rank_main(folder, size, rank, function):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_SIZE=str(size))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    try:
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
        torch.save(function(rank), folder / f"{rank}.result")
        dist.barrier()
    except BaseException:
        (folder / f"{rank}.error").write_text(f"rank {rank} of {size}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)


def await_ranks(processes, folder):
    """Returns when all have succeeded, and raises as soon as one has not."""
    running = {process.sentinel: process for process in processes}
    while running:
        ended = wait(list(running), PATIENCE)
        assert ended, f"{len(running)} of {len(processes)} ranks hang"
        for process in map(running.pop, ended):
            process.join()
            if process.exitcode != 0:
                reports = "\n".join(path.read_text() for path in sorted(folder.glob("*.error")))
                raise RuntimeError(reports or f"a rank ended with status {process.exitcode}")


def run_ranks(size, function):
    """Calls `function(rank)` in `size` processes that form one process group, and returns their results in order."""
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [fork.Process(target=rank_main, args=(folder, size, rank, function)) for rank in range(size)]
        for process in processes:
            process.start()
        try:
            await_ranks(processes, folder)
        finally:
            for process in processes:
                process.kill()
                process.join()
        return [load(folder / f"{rank}.result") for rank in range(size)]
