"""Hugging Face folders as sources, and as=hf's files."""

import json
import mmap
import struct

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from convert.tiny import CONFIGS, VOCAB, assert_logits, logits, opened, saved, tiny
from support.models import Gpt, shard_name
from support.mounts import listing
from support.trees import assert_same, load

AS_HF = {"as": "hf"}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, edit):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors")


def expected_piece(name, tensor, rank):
    """At mp=2. GPT-2's matrices are [in, out]."""
    if name.endswith(("wte.weight", "embed_tokens.weight", "embeddings.weight", "embed_in.weight", "embed_out.weight")):
        name = "lm_head.weight"
    layer, kind = name.split(".")[-2:]
    if layer == "lm_head":
        return torch.cat([tensor, torch.zeros(1, 48)]).chunk(2)[rank]
    if layer == "c_attn":
        return torch.cat([part.chunk(2, -1)[rank] for part in tensor.chunk(3, -1)], -1)
    if layer in ("c_fc", "c_proj"):
        axis = -1 if layer == "c_fc" else 0 if kind == "weight" else None
    elif layer in ("o_proj", "down_proj", "dense", "dense_4h_to_h"):
        axis = 1 if kind == "weight" else None
    else:
        axis = 0 if layer.endswith("_proj") or layer in ("query_key_value", "dense_h_to_4h") else None
    return tensor if axis is None else tensor.chunk(2, axis)[rank]


@pytest.mark.parametrize("model_type", CONFIGS)
def test_ranks_keep_the_models_own_names(ckptfs, tmp_path, model_type):
    weights = load_file(saved(tiny(model_type), tmp_path) / "model.safetensors")
    mount = ckptfs.mount(tmp_path, mp=2, vocab_multiple=1)
    assert listing(mount) == ["config.json", "generation_config.json", shard_name(0), shard_name(1)]
    for rank in range(2):
        state = load(mount / shard_name(rank), weights_only=True)
        assert state["mp_world_size"] == 2
        expected = {name: expected_piece(name, tensor, rank) for name, tensor in weights.items()}
        assert_same(state["module"], expected, ordered=False)


@pytest.mark.parametrize("model_type", CONFIGS)
def test_the_configuration_survives_the_neutral_form(ckptfs, tmp_path, model_type):
    model = tiny(model_type)
    again = opened(ckptfs.mount(saved(model, tmp_path), **AS_HF))
    assert (type(again), again.config.eos_token_id) == (type(model), 2)
    assert torch.equal(logits(again), logits(model))


def save_pickled(model, folder, parts):
    model.config.save_pretrained(folder)
    weights = model.state_dict()
    if parts == 1:
        torch.save(weights, folder / "pytorch_model.bin")
        return
    places = {name: f"pytorch_model-{i % parts + 1:05d}-of-{parts:05d}.bin" for i, name in enumerate(weights)}
    for file in set(places.values()):
        torch.save({name: weights[name] for name in weights if places[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.mark.parametrize(
    "save",
    [
        lambda model, folder: saved(model, folder, max_shard_size="100KB"),
        lambda model, folder: save_pickled(model, folder, 1),
        lambda model, folder: save_pickled(model, folder, 3),
        lambda model, folder: save_pickled(model, saved(model, folder), 1),
        lambda model, folder: saved(model.transformer, folder),
    ],
    ids=["indexed", "bin", "indexed bin", "both", "base model"],
)
def test_every_way_of_saving(ckptfs, tmp_path, save):
    model = tiny("gpt2")
    save(model, tmp_path)
    mount = ckptfs.mount(tmp_path, **AS_HF)
    assert [name for name in listing(mount) if "model" in name] == ["model.safetensors"]
    assert_same(opened(mount).state_dict(), model.state_dict())


@pytest.mark.parametrize("view", [{}, AS_HF])
def test_a_cast_stays_a_hugging_face_folder(ckptfs, tmp_path, view):
    model = tiny("llama")
    cast = opened(ckptfs.mount(saved(model, tmp_path), dtype="bf16", **view), dtype="auto")
    assert_same(cast.state_dict(), model.bfloat16().state_dict())


def test_more_than_five_gigabytes_get_an_index(ckptfs, tmp_path):
    """The source is a sparse file, with a vocabulary large enough for each of its two tables to take 3 GB."""
    vocab = 3 * 10**9 // (48 * 4)
    weights = tiny("llama").state_dict()
    saved(tiny("llama"), tmp_path)
    edit_json(tmp_path / "config.json", vocab_size=vocab)
    header, end = {}, 0
    for name, tensor in weights.items():
        shape = [vocab if size == VOCAB else size for size in tensor.shape]
        start, end = end, end + 4 * torch.Size(shape).numel()
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, tensor in weights.items():
            file.seek(8 + len(text) + header[name]["data_offsets"][0])
            file.write(tensor.numpy().tobytes())
        file.truncate(8 + len(text) + end)

    mount = ckptfs.mount(tmp_path, cache="off", **AS_HF)
    index = json.loads((mount / "model.safetensors.index.json").read_text())
    assert index["metadata"] == {"total_size": end}
    assert sorted(set(index["weight_map"].values())) == [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    assert index["weight_map"].keys() == weights.keys()
    for name, file in index["weight_map"].items():
        with safe_open(mount / file, "numpy") as tensors:
            assert (tensors.get_slice(name)[: len(weights[name])] == weights[name].numpy()).all()
    assert "model.safetensors" in listing(ckptfs.mount(tmp_path, dtype="fp16", **AS_HF))


def test_a_head_that_only_claims_to_be_tied_is_not_served(ckptfs, tmp_path):
    edit_json(saved(tiny("llama"), tmp_path) / "config.json", tie_word_embeddings=True)
    mount = ckptfs.mount(tmp_path, **AS_HF)
    with pytest.raises(OSError, match="Input/output"):
        (mount / "model.safetensors").read_bytes()
    assert "lm_head.weight" in mount.errors()


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda f: edit_json(f / "config.json", model_type="t5"), ["model_type t5", "as=hf"]),
        (lambda f: (f / "config.json").unlink(), ["no config.json"]),
        (lambda f: (f / "config.json").write_text("{"), ["config.json"]),
        (lambda f: edit_json(f / "config.json", num_hidden_layers=5), ["no tensor for", "layers.4."]),
        (lambda f: edit_json(f / "config.json", num_hidden_layers=3), ["model.layers.3.", "no counterpart"]),
        (lambda f: edit_json(f / "config.json", num_hidden_layers=2**30), ["too few tensors"]),
        (lambda f: edit_json(f / "config.json", num_key_value_heads=3), ["k_proj.weight", "[24, 48]"]),
        (lambda f: edit_json(f / "config.json", rope_scaling={"rope_type": "yarn"}), ["rope_scaling", "yarn"]),
        (lambda f: edit_weights(f, lambda w: w.pop("model.norm.weight")), ["final_norm.weight"]),
        (lambda f: edit_weights(f, lambda w: w.update(score=torch.ones(2))), ["score", "rules=FILE"]),
    ],
)
def test_a_folder_that_does_not_add_up_is_refused(ckptfs, tmp_path, damage, words):
    damage(saved(tiny("llama"), tmp_path))
    ckptfs.refuses(tmp_path, *words, **{"as": "megatron"})


def test_an_incomplete_download_is_refused(ckptfs, tmp_path):
    saved(tiny("llama"), tmp_path, max_shard_size="100KB")
    second = sorted(tmp_path.glob("model-*"))[1]
    second.unlink()
    ckptfs.refuses(tmp_path, second.name, "finish the download", mp=1)
    (tmp_path / "model.safetensors.index.json").unlink()
    ckptfs.refuses(tmp_path, "no index", mp=1)


@pytest.mark.parametrize(
    ("model_type", "options", "words"),
    [
        ("gpt2", {"as": "onnx"}, ["as=onnx", "hf", "megatron"]),
        ("gpt2", {"as": "llama"}, ["position_kind=learned", "cannot express"]),
        ("bloom", {"as": "megatron"}, ["position_kind=alibi"]),
        ("gpt_neox", {"as": "megatron"}, ["parallel_residual=true"]),
        ("mistral", {"as": "llama"}, ["window=4"]),
        ("qwen2", {"as": "llama"}, ["qkv_bias=true"]),
        ("llama", {"as": "llama", "dialect": "llama2"}, ["rotary_base=50", "10000"]),
        ("llama", {"as": "megatron", "dialect": "llama2"}, ["te local"]),
        ("llama", {"as": "hf", "mp": 2}, ["whole tensors"]),
        ("llama", {"as": "hf", "pp": 2}, ["pp="]),
        ("llama", {"as": "deepspeed", "mp": 3}, ["2 key-value heads", "valid sizes: 1 2"]),
        ("llama", {"mp": 2}, ["vocab_multiple="]),
    ],
)
def test_what_a_target_cannot_express_is_refused(ckptfs, tmp_path, model_type, options, words):
    ckptfs.refuses(saved(tiny(model_type), tmp_path), *words, **options)


def test_other_models_in_a_tree_pass_through(ckptfs, tmp_path):
    model = Gpt()
    model.save_tag(tmp_path, 2, "step1", "latest")
    saved(tiny("llama"), tmp_path)
    edit_json(saved(tiny("gpt2"), tmp_path / "reward") / "config.json", model_type="t5")
    mount = ckptfs.mount(tmp_path, mp=3, heads=12)
    model.assert_shards(mount / "step1", 3)
    for name in ("model.safetensors", "reward/model.safetensors"):
        assert (mount / name).read_bytes() == (tmp_path / name).read_bytes()
    assert_logits(logits(opened(mount)), logits(tiny("llama")))


def test_safetensors_stay_in_the_page_cache_between_mappings(ckptfs, tmp_path):
    def mapped(mount):
        with open(mount / "model.safetensors", "rb") as file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as data:
            return data[:], mount.stats()["bytes_served"]

    source = saved(tiny("llama"), tmp_path)
    for io, served_again in ((None, False), ("direct", True)):
        mount = ckptfs.mount(source, dtype="bf16", io=io, **AS_HF)
        (first, served), (second, in_all) = mapped(mount), mapped(mount)
        assert first == second
        assert (in_all > served) == served_again
