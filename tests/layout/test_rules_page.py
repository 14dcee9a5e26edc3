"""docs/rules.md: its walk-through as written, and that its reference leaves nothing out."""

import json
import os
import re
import subprocess

import pytest

from support.docs import code_blocks, page
from support.models import noise, piece, save_files, shard_name
from support.mounts import BINARY, is_mounted
from support.trees import assert_same, load

NOVEL = {  # name: shape, axis, sections
    "embed.weight": ((96, 48), 0, 1),
    "blocks.0.ln.weight": ((48,), None, 1),
    "blocks.0.qkv.weight": ((144, 48), 0, 3),
    "blocks.0.proj.weight": ((48, 48), 1, 1),
    "blocks.0.proj.bias": ((48,), None, 1),
    "blocks.0.up.weight": ((240, 48), 0, 2),
    "blocks.0.down.weight": ((48, 120), 1, 1),
}


def state(mp, rank):
    weights = {
        name: noise(name, *shape) if axis is None else piece(noise(name, *shape), axis, mp, rank, sections)
        for name, (shape, axis, sections) in NOVEL.items()
    }
    return {"module": weights, "mp_world_size": mp}


@pytest.fixture
def folder(tmp_path):
    save_files(tmp_path / "novel", [state(2, 0), state(2, 1)])
    (tmp_path / "novel" / "config.json").write_text('{"n_head": 12, "tp_size": 2}')
    (tmp_path / "novel.json").write_text(code_blocks("rules.md", "json")[0])
    yield tmp_path
    for path in filter(is_mounted, tmp_path.iterdir()):
        subprocess.run(["fusermount3", "-u", path], check=True)


def test_the_walk_through_prints_what_the_page_shows(folder):
    env = os.environ | {"PATH": f"{BINARY.parent}:{os.environ['PATH']}", "XDG_CACHE_HOME": str(folder / "cache")}
    steps = re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", "".join(code_blocks("rules.md", "console")), re.MULTILINE)
    for command, shown in steps:
        with (folder / "output").open("w+") as output:
            subprocess.run(["bash", "-c", command], cwd=folder, env=env, stdout=output, stderr=output, check=False)
            output.seek(0)
            assert output.read().replace(f"{folder}/", "") == shown, command
    assert_same([load(folder / "mnt" / shard_name(rank)) for rank in range(3)], [state(3, rank) for rank in range(3)])
    assert json.loads((folder / "mnt" / "config.json").read_text()) == {"n_head": 12, "tp_size": 3}


def test_the_reference_has_every_key_and_function(ckptfs, folder):
    def known(rules):
        (folder / "wrong.json").write_text(json.dumps(rules))
        message = ckptfs.refuses(folder / "novel", "wrong.json:1", rules=folder / "wrong.json")
        return re.findall(r"\w+", message.rpartition(":")[2])

    wrong = {"wrong": 1}
    sections = [wrong, {"tensors": [wrong]}, {"convert": wrong}, {"torch_dist": wrong}]
    sections += [{"convert": {key: [wrong]}} for key in ("names", "parts", "settings")]
    sections += [
        {"architecture": "new"} | rules for rules in (wrong, {"hf": {"model_type": "a", "class": "A"} | wrong})
    ]
    sections += [{"architecture": "new", "tensors": {"a": wrong}, "hf": {"model_type": "a", "class": "A"}}]
    keys = [key for rules in sections for key in known(rules)]
    functions = known({"facts": {"heads": "wrong()"}})
    assert {"tensors", "axis", "holds", "stacks", "round_up"} <= {*keys, *functions}
    text = page("rules.md")
    assert [key for key in keys if f"`{key}`" not in text] + [
        name for name in functions if f"`{name}(" not in text
    ] == []
