"""Puts results into docs/performance.md, each between `<!-- NAME -->` and `<!-- end -->`, and draws its chart."""

import re
from collections.abc import Iterator

from matplotlib import rc_context
from matplotlib.figure import Figure

from support.mounts import REPOSITORY

PAGE = REPOSITORY / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")
BARS = {  # by column
    "First / real": ("ckptfs, first load", "#1f5fa8"),
    "Again / real": ("ckptfs, again", "#7fb2e5"),
    "DeepSpeed / real": ("DeepSpeed", "#b0b0b0"),
}
THICKNESS = 0.27


def publish(name: str, text: str) -> None:
    before, start, rest = PAGE.read_text().partition(f"<!-- {name} -->\n")
    _, end, after = rest.partition("<!-- end -->")
    if not end:
        raise SystemExit(f"bench: {PAGE} has no place marked <!-- {name} -->")
    PAGE.write_text(f"{before}{start}\n{text}\n\n{end}{after}")


def published_rows() -> Iterator[dict[str, str]]:
    for table in re.findall(r"(?:^\|.*\n)+", PAGE.read_text(), re.MULTILINE):
        columns, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        yield from (dict(zip(columns, row)) for row in rows)


def draw_chart() -> None:
    """From the page itself, so that the two agree even if only some tables are new."""
    rows = [row for row in published_rows() if any(map(row.get, BARS))]
    figure = Figure(figsize=(8, 1.1 + 0.62 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for slot, (column, (label, color)) in enumerate(BARS.items(), start=-1):
        bars = {at + slot * THICKNESS: float(row[column]) for at, row in enumerate(rows) if row.get(column)}
        drawn = axes.barh(list(bars), list(bars.values()), THICKNESS, label=label, color=color)
        axes.bar_label(drawn, fmt="%.3g", padding=3, fontsize=8, bbox={"color": "white", "pad": 0})
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--", label="files converted beforehand")
    axes.set_yticks(range(len(rows)), [row["Work"] for row in rows])
    axes.set_xlabel("Time to load every rank, files converted beforehand being 1")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False, fontsize=9)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "ckptfs"}):
        figure.savefig(CHART, metadata={"Date": None, "Creator": None})
