"""Measures ckptfs beside real files and DeepSpeed's loader, with a warm page cache.

Every rank is loaded in a new process, after sync, in interleaved rounds; times are medians.
"First" includes the mount, with an empty cache and true CRCs; "again" reuses that mount.
Targets are in brackets, and hold from 1 GB up. The exit status is 1 if one is missed.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import loads, metadata
from benchmarks.report import Figure, machine, table
from benchmarks.workspace import Workspace

SUITES = [metadata.run, loads.run]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/bench", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("only", nargs="?", default="", help="run only the rows whose name holds this text")
    parser.add_argument("--gigabytes", type=float, default=1.0, help="size of the model (default: 1)")
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    parser.add_argument("--folder", default="/var/tmp", help="on the disk to measure; needs 4 times the size")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    print(f"{machine()}; {arguments.gigabytes:g} GB, {arguments.rounds} rounds", flush=True)
    cells = []
    with tempfile.TemporaryDirectory(prefix="ckptfs-bench-", dir=arguments.folder) as folder:
        workspace = Workspace(Path(folder), arguments.gigabytes, arguments.rounds)
        for suite in SUITES:
            if rows := suite(workspace, arguments.only.lower()):
                print(f"\n{table(rows)}", flush=True)
                cells += [cell for row in rows for cell in row.values()]
    if not cells:
        print(f"bench: no row is named like {arguments.only!r}", file=sys.stderr)
        return 2
    return int(any(isinstance(cell, Figure) and cell.missed for cell in cells))


sys.exit(main())
