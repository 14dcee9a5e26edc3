"""The weights, arguments and configuration of DeepSpeed's pipeline checkpoints."""

import json
import shutil
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
import yaml

from layout.pipeline_models import MULTIPLE, VOCAB, Pipe, layer_name
from support.models import noise, save_files, shard_name
from support.trees import assert_same, load

MODELS = {
    "bloom": Pipe("bloom"),
    "bloom-gated": Pipe("bloom", gated=True),
    "fork": Pipe("megatron-deepspeed"),
    "fork-blocks": Pipe("megatron-deepspeed", qkv_blocks=True),
    "fork-llama": Pipe("megatron-deepspeed", kv_heads=6, gated=True, tied=False),
    "neox": Pipe("gpt-neox"),
    "neox-20b": Pipe("gpt-neox", summed=True, tied=False),
    "neox-llama": Pipe("gpt-neox", kv_heads=6, qkv_blocks=True, gated=True, summed=True),
}


def rules(folder, **content):
    (folder / "rules.json").write_text(json.dumps(content))
    return folder / "rules.json"


def edit_engine_files(folder, edit):
    for path in folder.glob("mp_rank_*"):
        state = load(path)
        edit(state)
        torch.save(state, path)


@pytest.mark.parametrize("name", MODELS)
def test_views_equal_files_cut_from_the_whole_model(ckptfs, tmp_path, name):
    model = MODELS[name]
    source = model.save(tmp_path / "src", mp=2, pp=2)
    mount = ckptfs.mount(source, **({"vocab": VOCAB} if model.is_neox else {}))
    for mp, pp in [(1, 1), (3, 4), (6, 2)]:
        model.assert_view(mount / f"mp{mp}-pp{pp}", mp, pp)
    ckptfs.refuses(source, f"is a {model.kind} checkpoint at mp=2,pp=2", "valid sizes: 1 2 3", mp=5)


def test_summed_biases_keep_their_terms_at_the_same_mp(ckptfs, tmp_path):
    model = MODELS["neox-20b"]
    mount = ckptfs.mount(model.save(tmp_path / "src", mp=2, pp=2), pp=4)
    for rank in range(2):
        assert_same(load(mount / layer_name(2, rank)), model.layer(2, 2, rank, spread=True))


def test_neox_without_configs_must_be_told_about_its_biases(ckptfs, tmp_path):
    model = MODELS["neox-20b"]
    source = model.save(tmp_path / "run/global_step7", mp=1, pp=1)
    shutil.move(source / "configs", tmp_path / "kept")
    ckptfs.refuses(source, "configs/", "gpt_j_residual", mp=2)
    told = ckptfs.mount(source, mp=2, rules=rules(tmp_path, facts={"gpt_j_residual": True}))
    assert_same(load(told / layer_name(2, 1)), model.layer(2, 2, 1))

    shutil.move(tmp_path / "kept", tmp_path / "run/configs")
    assert_same(load(ckptfs.mount(source, mp=2) / layer_name(2, 1)), model.layer(2, 2, 1))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            '# ünïcode\n{\n  "pipe-parallel-size": 2, # stages\n  "x": {"model_parallel_size": 1},\n'
            '  "model_parallel_size": 1,\n  "num_layers": 4,\n}\n',
            '# ünïcode\n{\n  "pipe-parallel-size": 1, # stages\n  "x": {"model_parallel_size": 1},\n'
            '  "model_parallel_size": 12,\n  "num_layers": 4,\n}\n',
        ),
        (
            "\ufeffnum_layers: 4\npipe_parallel_size: 2\n",
            '\ufeff"model_parallel_size": 12\nnum_layers: 4\npipe_parallel_size: 1\n',
        ),
        (
            '{"num_layers": 4, "pipe_parallel_size": 2}',
            '{"model_parallel_size": 12,\n "num_layers": 4, "pipe_parallel_size": 1}',
        ),
    ],
)
def test_yaml_is_edited_in_place(ckptfs, tmp_path, before, after):
    source = MODELS["neox"].save(tmp_path / "src", mp=1, pp=2)
    others = {"setup.yml": "data_path: a # kept\n", "notes.txt": "{ no YAML"}
    for name, text in (others | {"model.yml": before}).items():
        (source / "configs" / name).write_text(text)
    mount = ckptfs.mount(source, mp=12, pp=1, vocab=VOCAB)
    assert {path.name: path.read_text() for path in (mount / "configs").iterdir()} == others | {"model.yml": after}
    assert yaml.safe_load(after)["model_parallel_size"] == 12


def test_neox_with_no_pipeline(ckptfs, tmp_path):
    model = MODELS["neox-llama"]
    source = save_files(tmp_path / "src", [model.sequential_state(2, rank, spread=True) for rank in range(2)])
    model.save_config(source, 2, 0)
    mount = ckptfs.mount(source, mp=3, vocab=VOCAB)
    for rank in range(3):
        assert_same(load(mount / shard_name(rank)), model.sequential_state(3, rank))
    assert yaml.safe_load((mount / "configs/model.yml").read_text()) == model.config(3, 0)


def test_the_fork_with_no_pipeline(ckptfs, tmp_path):
    model = MODELS["fork-blocks"]
    mount = ckptfs.mount(save_files(tmp_path / "src", [model.nested_state(2, rank) for rank in range(2)]), mp=3)
    for rank in range(3):
        assert_same(load(mount / shard_name(rank)), model.nested_state(3, rank))


def test_the_fork_is_refused_if_its_arguments_do_not_date_it(ckptfs, tmp_path):
    model = MODELS["fork"]
    source = model.save(tmp_path / "src", mp=2, pp=1)
    edit_engine_files(source, lambda state: delattr(state["args"], "ds_pipeline_enabled"))
    ckptfs.refuses(source, "qkv=blocks", "qkv=interleaved", mp=3)
    assert_same(load(ckptfs.mount(source, mp=3, qkv="interleaved") / layer_name(2, 1)), model.layer(2, 3, 1))


def test_bloom_keeps_a_fixed_vocabulary_and_averages_norms_when_told(ckptfs, tmp_path):
    model = MODELS["bloom"]
    source = model.save(tmp_path / "src", mp=4, pp=1)
    edit_engine_files(source, lambda state: setattr(state["args"], "pad_vocab_size_to", 16 * MULTIPLE))
    for rank in range(4):
        norm = OrderedDict(weight=torch.full((24,), float(rank)).half(), bias=torch.zeros(24).half())
        torch.save(norm, source / layer_name(model.norm, rank))
    ckptfs.refuses(source, f"{model.norm}.weight", "replicas=mean", mp=1)
    mount = ckptfs.mount(source, mp=1, replicas="mean")
    assert load(mount / layer_name(model.norm, 0))["weight"].tolist() == [1.5] * 24
    assert len(load(mount / layer_name(1, 0))["word_embeddings.weight"]) == 16 * MULTIPLE


def test_layers_with_no_model_axis_keep_their_names(ckptfs, tmp_path):
    layers = {
        "layer_00-model_states.pt": OrderedDict(weight=noise("a", 4, 3), bias=noise("b", 4)),
        "layer_01-model_states.pt": OrderedDict(),
        "layer_100-model_states.pt": OrderedDict(weight=noise("c", 2, 4)),
    }
    source = save_files(tmp_path / "src", [{"module": None, "mp_world_size": 2}] * 2)
    for name, state in layers.items():
        torch.save(state, source / name)
    ckptfs.refuses(source, "0.weight", "unknown=replicate", mp=2)
    mount = ckptfs.mount(source, pp=3)
    expected = layers | {shard_name(rank): {"module": None, "mp_world_size": 3} for rank in range(3)}
    assert_same({path.name: load(path) for path in Path(mount).iterdir()}, expected, ordered=False)


@pytest.mark.parametrize(
    ("name", "missing", "words"),
    [
        ("bloom", layer_name(4, 1), [layer_name(4, 1), "missing"]),
        ("bloom", "layer_04-*", ["3 blocks", "num_layers is 4"]),
        ("bloom", "layer_08-*", ["final norm"]),
        ("bloom", "mp_rank_0[23]*", ["mp_rank_02", "saved by 4"]),
        ("bloom", "*model_01*", ["model-parallel size of 2"]),
        ("fork-llama", "layer_07-*", ["untied head"]),
        ("neox-20b", "layer_08-*", ["untied head"]),
        ("neox", "layer_03-*", ["3 attention blocks"]),
    ],
)
def test_missing_files_are_named(ckptfs, tmp_path, name, missing, words):
    source = MODELS[name].save(tmp_path / "src", mp=2, pp=2)
    for path in source.glob(missing):
        path.unlink()
    ckptfs.refuses(source, *words, mp=1)


def test_views_that_cannot_be(ckptfs, tmp_path):
    source = MODELS["neox-llama"].save(tmp_path / "src", mp=2, pp=2)
    ckptfs.refuses(source, "6 key-value heads", "valid sizes: 1 2 3 6", mp=4, vocab=VOCAB)
    ckptfs.refuses(source, "pp=10", "9 positions", pp=10)
    ckptfs.refuses(source, "at least 9 positions", "tied head", stages="0:4:8")
    ckptfs.refuses(source, "vpp=", pp=2, vpp=2)
    ckptfs.refuses(MODELS["bloom"].save(tmp_path / "bloom", 1, 1), "no place for the scales", quant="int8")

    (source / "configs/other.yml").write_text("num_kv_heads: 3\n")
    ckptfs.refuses(source, "other.yml", "num_kv_heads", mp=1)
    (source / "configs/other.yml").write_text("a: 1\nb: [\n")
    ckptfs.refuses(source, "other.yml:3:1", mp=1)
    (source / "configs/other.yml").unlink()

    torch.save(load(source / shard_name(2)) | {"iteration": 8}, source / shard_name(2))
    shutil.copy(source / shard_name(2), source / shard_name(3))
    ckptfs.refuses(source, "iteration is 7", shard_name(2), mp=1)
