"""A loader that maps safetensors and copies every weight out, as one that moves them to a GPU does."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median

from safetensors.torch import load_file

from benchmarks import convert
from benchmarks.measure import collect, seconds_for_ranks, timed
from benchmarks.report import Figure, Row
from benchmarks.workspace import Workspace

LLAMA = convert.CASES[0]
NAME = "Llama as=hf, mapped and copied"


def seconds_to_copy(folder: Path) -> float:
    def copy(_rank: int) -> object:
        return [weight.clone() for file in sorted(folder.glob("*.safetensors")) for weight in load_file(file).values()]

    return seconds_for_ranks(1, copy)


def one_round(workspace: Workspace) -> Iterator[tuple[str, float]]:
    source, real = LLAMA.prepare(workspace)
    yield "real", seconds_to_copy(real)
    with workspace.ckptfs() as ckptfs:
        mounting, mount = timed(lambda: ckptfs.mount(source, **convert.AS_HF))
        yield "first", mounting + seconds_to_copy(mount.path)
        yield "again", seconds_to_copy(mount.path)


def run(workspace: Workspace, only: str) -> list[Row]:
    if only not in NAME.lower():
        return []
    samples = collect(workspace.rounds, lambda: one_round(workspace))
    real, first, again = (median(samples[name]) for name in ("real", "first", "again"))
    return [
        {
            "Work": NAME,
            "Real files": Figure(real, " s"),
            "First / real": Figure(first / real, at_most=1.9),
            "Again / real": Figure(again / real, at_most=1.25),
        }
    ]
