"""The line of progress, which only a terminal gets. The first bytes always draw it, however fast the rest go."""

import re

import pytest
import torch

from support.models import Gpt, save_files

ERASE = "\r\x1b[K"
SIZE = r"[\d.]+ \w*B"
PROGRESS = re.compile(rf"(\w+) {SIZE} of ({SIZE}), {SIZE}/s, \d+:\d\d left")
MODEL = Gpt(layers=1)


def assert_progress(ckptfs, arguments, stages, status=0):
    """`stages` has each verb's total in bytes. Once progress is erased, what stays is what a pipe gets."""
    *drawn, rest = ckptfs.run_on_terminal(*arguments, status=status).split(ERASE)
    matches = [PROGRESS.fullmatch(part) for part in drawn]
    assert {match.groups() for match in matches if match} == {(verb, f"{size / 1024:.1f} KiB") for verb, size in stages}
    stays = "".join(part for part, match in zip(drawn, matches) if not match) + rest
    piped = ckptfs.run(*arguments, status=status)
    assert stays.replace("\r\n", "\n") == piped.stderr + piped.stdout and "\x1b" not in piped.stderr


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize("findings", [0, 1])
def test_verify_of_one(ckptfs, tmp_path, findings):
    states = MODEL.states(2)
    states[0]["module"]["transformer.layers.0.attention.dense.weight"][0, :findings] = torch.nan
    source = save_files(tmp_path, states)
    assert_progress(ckptfs, ["verify", source], [("verified", size_of(source))], status=findings)


def test_verify_of_two(ckptfs, tmp_path):
    both = 2 * sum(weight.nbytes for weight in MODEL.weights.values())
    assert_progress(
        ckptfs, ["verify", MODEL.save(tmp_path / "a", 2), MODEL.save(tmp_path / "b", 3)], [("verified", both)]
    )


def test_warm(ckptfs, tmp_path):
    source = MODEL.save(tmp_path, 2)
    size = size_of(ckptfs.export(source, mp=3, dtype="bf16"))
    arguments = ["warm", source, *ckptfs.options(mp=3, dtype="bf16")]
    assert_progress(ckptfs, arguments, [("warmed", size), ("checked", size)])
