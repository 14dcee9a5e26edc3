"""The checkpoints that benchmarks read."""

import tempfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from benchmarks.measure import in_new_process
from support.models import Gpt, noise, shard_name
from support.mounts import Ckptfs

HIDDEN, HEADS, VOCAB = 1536, 24, 6144  # divide by every size that a case uses
LAYER_BYTES = 12 * HIDDEN * HIDDEN * 2


class QuickGpt(Gpt):  # type: ignore[misc]
    """Is never whole in memory. Tensors of one shape are the same noise, rotated so that no two are equal."""

    def shard(self, mp: int, rank: int) -> OrderedDict[str, torch.Tensor]:
        drawn = cache(lambda shape: noise(str(shape), *shape, dtype=self.dtype))
        return OrderedDict(
            (name, self.cut(name, drawn(shape).roll(serial), mp, rank))
            for serial, (name, shape) in enumerate(self.shapes())
        )


def save(model: Gpt, folder: Path, mp: int) -> None:
    for rank in range(mp):
        torch.save(model.state(mp, rank), folder / shard_name(rank))


@dataclass(frozen=True)
class Workspace:
    folder: Path
    gigabytes: float
    rounds: int

    def saved(self, name: str, write: Callable[[Path], None]) -> Path:
        """A folder that is written on first use, by another process."""
        path, draft = self.folder / name, self.folder / f"{name}.draft"
        if not path.exists():
            draft.mkdir(parents=True, exist_ok=True)
            in_new_process(lambda: write(draft))
            draft.rename(path)
        return path

    def checkpoint(self, mp: int) -> Path:
        """The fp16 model as `mp` ranks would have saved it."""
        layers = max(1, round(self.gigabytes * 1e9 / LAYER_BYTES))
        model = QuickGpt(layers=layers, hidden=HIDDEN, heads=HEADS, vocab=VOCAB)
        return self.saved(f"saved-by-{mp}", lambda folder: save(model, folder, mp))

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            yield Path(folder)

    @contextmanager
    def ckptfs(self) -> Iterator[Ckptfs]:
        """The binary with an empty cache."""
        with self.scratch() as scratch, Ckptfs(scratch) as program:
            yield program
