"""Runs rewrite.c, which reads a file with ckptfs's readers and writes it again with its writers."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from support.mounts import BINARY, PATIENCE

PROGRAM = BINARY.parent / "tests" / "format" / "format_rewrite"


@dataclass
class Rewriter:
    folder: Path
    count: int = 0

    def run(self, source, suffix, *options):
        self.count += 1
        if isinstance(source, bytes):
            path = self.folder / f"source{self.count}{suffix}"
            path.write_bytes(source)
            source = path
        target = self.folder / f"target{self.count}{suffix}"
        command = [PROGRAM, source, target, *options]
        return source, target, subprocess.run(command, capture_output=True, errors="replace", timeout=PATIENCE)

    def __call__(self, source, *options, suffix=".pt"):
        """The rewritten file. `self.tensors` then describes what was taken for a tensor, by path."""
        _, target, result = self.run(source, suffix, *options)
        assert result.returncode == 0, result.stderr
        self.tensors = dict(line.rsplit(": ", 1) for line in result.stdout.splitlines())
        return target

    def refuses(self, source, *phrases, suffix=".pt"):
        path, _, result = self.run(source, suffix)
        assert result.returncode == 1, result.stderr
        for phrase in (path.name, *phrases):
            assert phrase in result.stderr
