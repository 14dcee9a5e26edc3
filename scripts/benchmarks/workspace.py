"""The checkpoints that benchmarks read."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measure import in_new_process
from support.models import Gpt
from support.mounts import Ckptfs

HIDDEN, HEADS, VOCAB = 1536, 24, 6144  # divide by every size that a case uses
LAYER_BYTES = 12 * HIDDEN * HIDDEN * 2


@dataclass(frozen=True)
class Workspace:
    folder: Path
    gigabytes: float
    rounds: int

    def checkpoint(self, mp: int) -> Path:
        """The fp16 model as `mp` ranks would have saved it, written on first use."""
        path = self.folder / f"saved-by-{mp}"
        if not path.exists():
            layers = max(1, round(self.gigabytes * 1e9 / LAYER_BYTES))
            in_new_process(lambda: Gpt(layers=layers, hidden=HIDDEN, heads=HEADS, vocab=VOCAB).save(path, mp))
        return path

    @contextmanager
    def ckptfs(self) -> Iterator[Ckptfs]:
        """The binary with an empty cache."""
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch, Ckptfs(scratch) as program:
            yield program
