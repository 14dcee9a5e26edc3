"""Results as Markdown tables. A run prints each figure beside its target; the manual gets the figures alone."""

import os
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path


@dataclass(frozen=True)
class Figure:
    value: float
    unit: str = ""
    at_most: float | None = None
    at_least: float | None = None

    @property
    def missed(self) -> bool:
        too_high = self.at_most is not None and self.value > self.at_most
        too_low = self.at_least is not None and self.value < self.at_least
        return too_high or too_low

    def __str__(self) -> str:
        return f"{self.value:{'.0f' if self.value >= 100 else '.3g'}}{self.unit}"

    def with_target(self) -> str:
        text = str(self)
        if self.at_most is not None:
            text += f" (≤ {self.at_most:g})"
        if self.at_least is not None:
            text += f" (≥ {self.at_least:g})"
        return f"**{text} missed**" if self.missed else text


Row = dict[str, Figure | str]  # by column


def table(rows: Sequence[Row], *, targets: bool) -> str:
    def text(cell: Figure | str) -> str:
        return cell.with_target() if targets and isinstance(cell, Figure) else str(cell)

    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([text(row.get(column, "")) for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def machine() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = found[1] if found else platform.machine()
    return (
        f"{len(os.sched_getaffinity(0))} cores of {processor}, Linux {platform.release()}, "
        f"torch {version('torch')}, DeepSpeed {version('deepspeed')}"
    )
