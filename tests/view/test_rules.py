"""Tensors that the built-in rules do not know, and a user's own rules for them."""

import json

import pytest

from support.models import Gpt, noise, piece, save_files, shard_name
from support.trees import assert_same, load

LAYER = "transformer.layers.0."
ADAPTER = {  # name: shape, axis
    LAYER + "adapter.up.weight": ((24, 5), 0),
    LAYER + "adapter.down.weight": ((5, 24), 1),
    LAYER + "adapter.experts": ((2, 12, 3), 1),
    LAYER + "gain": ((5,), None),
}
RULES = [
    {"match": "*.adapter.up.weight", "axis": 0},
    {"match": "*.adapter.down.weight", "axis": 1},
    {"match": "*.adapter.experts", "axis": 1},
    {"match": "*.gain", "copies": "equal"},
]


def states(mp, further):
    result = Gpt().states(mp)
    for rank, state in enumerate(result):
        for name, (shape, axis) in further.items():
            whole = noise(name, *shape)
            state["module"][name] = whole if axis is None else piece(whole, axis, mp, rank)
    return result


def shards(folder, mp):
    return [load(folder / shard_name(rank)) for rank in range(mp)]


@pytest.fixture
def write_rules(tmp_path):
    def write(content):
        path = tmp_path / "mine.json"
        path.write_text(content if isinstance(content, str) else json.dumps({"tensors": content}))
        return path

    return write


def test_a_tensor_with_no_rule_is_refused(ckptfs, tmp_path):
    source = save_files(tmp_path, states(2, {LAYER + "gain": ((5,), None)}))
    ckptfs.refuses(source, LAYER + "gain", "rules=", "unknown=replicate", mp=3)


def test_unknown_replicate_copies_it(ckptfs, tmp_path):
    further = {LAYER + "gain": ((5,), None)}
    mount = ckptfs.mount(save_files(tmp_path, states(2, further)), mp=3, unknown="replicate")
    assert_same(shards(mount, 3), states(3, further))


def test_unknown_replicate_still_checks_that_it_is_a_replica(ckptfs, tmp_path):
    source = save_files(tmp_path, states(2, {LAYER + "adapter.up.weight": ((24, 5), 0)}))
    ckptfs.refuses(source, LAYER + "adapter.up.weight", mp=3, unknown="replicate")


@pytest.mark.parametrize(("saved", "mp"), [(2, 3), (4, 1), (1, 6)])
def test_rules_add_to_the_built_in_ones(ckptfs, tmp_path, write_rules, saved, mp):
    mount = ckptfs.mount(save_files(tmp_path / "source", states(saved, ADAPTER)), mp=mp, rules=write_rules(RULES))
    assert_same(shards(mount, mp), states(mp, ADAPTER))


def test_rules_come_before_the_built_in_ones(ckptfs, tmp_path, write_rules):
    further = {"position_embeddings.weight": ((8, 48), 1)}
    rules = write_rules([{"match": "position_embeddings.weight", "axis": 1}])
    mount = ckptfs.mount(save_files(tmp_path / "source", states(2, further)), mp=3, rules=rules)
    assert_same(shards(mount, 3), states(3, further))


def test_a_relative_path_means_what_it_meant_where_typed(ckptfs, tmp_path, write_rules, monkeypatch):
    save_files(tmp_path / "source", states(2, ADAPTER))
    monkeypatch.chdir(tmp_path)
    assert_same(shards(ckptfs.mount("source", mp=3, rules=write_rules(RULES).name), 3), states(3, ADAPTER))


BAD_RULES = {
    "not JSON": ('{"tensors": [', ["mine.json"]),
    "not a list": ('{"tensors": 3}', ["mine.json:1", "list"]),
    "no pattern": ([{"axis": 0}], ["mine.json", "match"]),
    "misspelt field": ([{"match": "*.gain", "axes": 0}, *RULES], ["mine.json", "axes"]),
    "axis as text": ([{"match": "*.gain", "axis": "rows"}, *RULES], ["mine.json:1", "rows"]),
    "no such axis": ([{"match": "*.adapter.up.weight", "axis": 2}, *RULES], ["adapter.up.weight", "axis"]),
    "does not divide": ([{"match": "*.gain", "axis": 0}, *RULES], [LAYER + "gain", "mp=3"]),
}


@pytest.mark.parametrize("case", BAD_RULES)
def test_bad_rules_are_refused(ckptfs, tmp_path, write_rules, case):
    content, words = BAD_RULES[case]
    ckptfs.refuses(save_files(tmp_path / "source", states(2, ADAPTER)), *words, mp=3, rules=write_rules(content))


def test_a_missing_rules_file_is_refused(ckptfs, tmp_path):
    ckptfs.refuses(Gpt().save(tmp_path, 2), "absent.json", mp=3, rules=tmp_path / "absent.json")
