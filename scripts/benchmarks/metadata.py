"""How long it takes to mount and list a large checkpoint. Its files are sparse."""

from pathlib import Path
from statistics import median

import torch

from benchmarks.measure import MIB, anonymous_bytes, in_new_process, size_of, timed
from benchmarks.report import Figure, Row
from benchmarks.workspace import Workspace
from support.models import Gpt, save_files

SAVED, MP = 4, 8
MODEL = Gpt(layers=32, hidden=4096, heads=32, vocab=51200, positions=2048)


def save_sparse(folder: Path) -> None:
    """torch.save skips the data, and memory that is never touched costs nothing."""
    MODEL.weights = {name: torch.empty(shape, dtype=MODEL.dtype, device="meta") for name, shape in MODEL.shapes()}
    states = MODEL.states(SAVED)
    for state in states:
        state["module"] = {name: torch.empty_like(tensor, device="cpu") for name, tensor in state["module"].items()}
    with torch.serialization.skip_data():
        save_files(folder, states)


def mount_and_list(workspace: Workspace, source: Path) -> tuple[float, int]:
    with workspace.ckptfs() as ckptfs:
        mounting, mount = timed(lambda: ckptfs.mount(source, mp=MP, heads=MODEL.heads))
        listing, _ = timed(lambda: size_of(mount.path))
        return mounting + listing, anonymous_bytes(mount.daemon.pid)


def run(workspace: Workspace, only: str) -> list[Row]:
    if only not in "mount and list":
        return []
    source = workspace.folder / "sparse"
    in_new_process(lambda: save_sparse(source))
    seconds, memory = zip(*(mount_and_list(workspace, source) for _ in range(workspace.rounds)))
    return [
        {
            "Work": f"Mount and list {size_of(source) / 1e9:.0f} GB, {SAVED} to {MP}",
            "Time": Figure(median(seconds), " s", at_most=0.5),
            "Daemon's memory": Figure(max(memory) / MIB, " MiB", at_most=256),
        }
    ]
