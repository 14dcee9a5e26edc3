"""The scripts that measure still run and report. What they report is not judged here."""

import re
import subprocess
from pathlib import Path

import pytest

from support.mounts import REPOSITORY

FIGURE = r"[\s*]*\d"


def run(script, *arguments):
    return subprocess.run([REPOSITORY / script, *arguments], capture_output=True, text=True, check=False)


def test_bench(tmp_path):
    smallest = ["--gigabytes", "0.05", "--rounds", "1", "--folder", tmp_path]
    result = run("scripts/bench", "loads", "export", "--only", "split", *smallest)
    for row in ("Split 1 to 4", "Export: split 1 to 4"):
        assert re.search(rf"\| {row} \|{FIGURE}", result.stdout), result.stderr
    assert result.returncode == ("missed" in result.stdout)
    assert list(tmp_path.iterdir()) == []


def test_bench_kernels():
    result = run("scripts/bench-kernels")
    assert result.returncode == 0, result.stderr
    for row in ("memcpy", "DeepSpeed int8, fp16"):
        assert re.search(row + FIGURE, result.stdout)


@pytest.mark.gpu
@pytest.mark.skipif(not Path("/dev/nvidiactl").exists(), reason="no NVIDIA GPU")
def test_gpu_check():
    result = run("scripts/gpu-check")
    assert result.returncode == 0, result.stdout + result.stderr
