"""Measures ckptfs beside real files and DeepSpeed's loader. docs/performance.md has the method.

Targets are in brackets, and hold from 1 GB up. The exit status is 1 if one is missed.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

from benchmarks import page
from benchmarks.report import Figure, Row, machine, table
from benchmarks.workspace import Workspace

# Modules with a run(workspace, only), which returns the rows whose name holds `only`.
SUITES = [
    "loads",
    "convert",
    "mapped",
    "megatron",
    "trainers",
    "serving",
    "metadata",
    "experts",
    "growth",
    "export",
    "cold",
    "remote",
    "overflow",
    "scale",
    "resume",
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/bench", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--only", default="", metavar="TEXT", help="run only the rows whose name holds this text")
    choice.add_argument("--publish", action="store_true", help="put the tables into the manual, and redraw its chart")
    parser.add_argument("--gigabytes", type=float, default=1.0, help="size of the model (default: 1)")
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    parser.add_argument(
        "--folder", type=Path, default="/var/tmp", help="on the disk to measure; needs 25 times the size"
    )
    parser.add_argument("--keep", action="store_true", help="leave the checkpoints in the folder, for the next run")
    arguments = parser.parse_args()
    for name in set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {name}")
    return arguments


def run_suites(arguments: argparse.Namespace, folder: Path) -> list[Row]:
    workspace = Workspace(folder, arguments.gigabytes, arguments.rounds)
    size = f"--gigabytes {arguments.gigabytes:g} --rounds {arguments.rounds}"
    print(f"{machine()}; {size}", flush=True)
    results = []
    for name in arguments.suites or SUITES:
        if rows := import_module(f"benchmarks.{name}").run(workspace, arguments.only.lower()):
            print(f"\n{table(rows, targets=True)}", flush=True)
            results += rows
        if arguments.publish:
            page.publish(name, f"{table(rows, targets=False)}\n\nFrom `scripts/bench {name} {size}`.")
    if arguments.publish:
        page.publish("machine", f"Measured on {machine()}.")
        page.draw_chart()
    return results


def main() -> int:
    arguments = parse_arguments()
    with ExitStack() as stack:
        if arguments.keep:
            folder = arguments.folder.resolve() / f"ckptfs-bench-{arguments.gigabytes:g}"
            folder.mkdir(exist_ok=True)
        else:
            folder = Path(
                stack.enter_context(tempfile.TemporaryDirectory(prefix="ckptfs-bench-", dir=arguments.folder))
            )
        rows = run_suites(arguments, folder)
    if not rows:
        print(f"bench: no row is named like {arguments.only!r}", file=sys.stderr)
        return 2
    return int(any(isinstance(cell, Figure) and cell.missed for row in rows for cell in row.values()))


sys.exit(main())
