"""ckptfs inspect."""

import argparse
import json
import os

import pytest
import torch
from safetensors.torch import save_file

from layout.megatron_models import Job, Megatron
from optimizer.made_up import Training, save
from support.models import Gpt, noise, save_files, shard_name

MODEL = Gpt(layers=1, version=2, head="tied")


@pytest.fixture
def inspect(ckptfs):
    def both_forms(path, **options):
        text = ckptfs.run("inspect", path, *ckptfs.options(**options))
        assert not text.stderr
        output = ckptfs.run("inspect", "--json", path, *ckptfs.options(**options)).stdout
        return json.loads(output, parse_constant=pytest.fail), text.stdout

    return both_forms


def test_describes_the_newest_tag(inspect, tmp_path):
    MODEL.save_tag(tmp_path, 2, tag="step10")
    MODEL.save_tag(tmp_path, 4, tag="step9")
    report, text = inspect(tmp_path, heads=12)
    (checkpoint,) = report["checkpoints"]
    assert (report["tags"], report["newest"], report["refusal"]) == (["step9", "step10"], "step9", None)
    assert report["bytes"] == sum(path.stat().st_size for path in (tmp_path / "step9").iterdir())
    assert (checkpoint["family"], checkpoint["sizes"]["mp"], checkpoint["optimizer"]) == ("deepspeed", 4, None)
    assert checkpoint["valid_mp"] == [1, 2, 3, 4, 6, 12]
    assert checkpoint["facts"]["qkv"] == "interleaved"
    assert checkpoint["parameters"] == sum(whole.numel() for whole in MODEL.weights.values())

    tensors = {tensor["name"]: tensor for tensor in checkpoint["tensors"]}
    assert tensors.pop("final_linear.weight")["tied_to"] == "word_embeddings.weight"
    assert {name: tuple(tensor["shape"]) for name, tensor in tensors.items()} == dict(MODEL.shapes())
    assert tensors["transformer.layers.0.attention.dense.weight"]["rule"] == "axis 1"
    assert "transformer.layers.0.mlp.dense_4h_to_h.weight float16 [48, 192] axis 1" in " ".join(text.split())
    assert inspect(tmp_path / "step10")[0]["checkpoints"][0]["sizes"]["mp"] == 2


def test_names_the_optimizer_and_every_size(inspect, tmp_path):
    report, text = inspect(save(tmp_path / "zero", Training().zero_files(2, 3)))
    assert "optimizer   ZeRO" in text and report["checkpoints"][0]["sizes"]["dp"] == 3
    job = Job(mp=2, pp=3, ep=2)
    (checkpoint,) = inspect(Megatron(experts=2).save(tmp_path / "moe", job))[0]["checkpoints"]
    assert (checkpoint["family"], checkpoint["sizes"]) == ("megatron", job.options() | {"dp": 1})


def test_shows_a_count_that_was_saved_as_a_float(inspect, tmp_path):
    report, text = inspect(Gpt(layers=1, extra={"args": argparse.Namespace(num_attention_heads=6.0)}).save(tmp_path, 2))
    assert report["checkpoints"][0]["valid_mp"] == [1, 2, 3, 6]
    assert repr(report["checkpoints"][0]["facts"]["heads"]) == "6" and " heads=6 " in text


def test_shows_a_tensor_that_no_rule_covers(ckptfs, inspect, tmp_path):
    states = MODEL.states(2)
    for state in states:
        state["module"]["adapter.weight"] = noise("adapter", 3, 5)
    report, text = inspect(save_files(tmp_path, states), mp=1)
    assert report["refusal"] in ckptfs.refuses(tmp_path, "adapter.weight", mp=1) and report["refusal"] in text
    *known, unknown = report["checkpoints"][0]["tensors"]
    assert unknown == {"name": "adapter.weight", "dtype": "float32", "rank_shape": [3, 5], "rule": None}
    assert all(tensor["shape"] for tensor in known)
    assert inspect(tmp_path, mp=1, unknown="replicate")[0]["refusal"] is None
    unchanged = inspect(tmp_path)[0]
    assert (unchanged["refusal"], unchanged["checkpoints"][0]["valid_mp"]) == (None, [2])
    assert any("adapter.weight" in notice for notice in unchanged["notices"])


@pytest.mark.parametrize(
    ("spoil", "options"),
    [
        (lambda tag: (tag / shard_name(1)).unlink(), {}),
        (lambda tag: os.truncate(tag / shard_name(2), 1000), {}),
        (lambda tag: (tag.parent / "latest").write_text("gone"), {}),
        (lambda tag: None, {"mp": 5, "heads": 12}),
    ],
    ids=["missing", "truncated", "tracker", "view"],
)
def test_says_what_a_mount_would(ckptfs, inspect, tmp_path, spoil, options):
    spoil(MODEL.save_tag(tmp_path, 4, tag="tag") / "tag")
    report, _ = inspect(tmp_path, **options)
    assert report["refusal"] in ckptfs.refuses(tmp_path, **options)
    assert report["tags"] == ["tag"] and report["checkpoints"][0]["sizes"]["mp"] == 4


@pytest.mark.parametrize("zipped", [True, False])
def test_tree_of_a_torch_file(inspect, tmp_path, zipped):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    loop = [1]
    loop.append(loop)
    saved = {
        "model": {"w": torch.nn.Parameter(noise("w", 2, 3))},
        "args": argparse.Namespace(lr=0.5, name="a\x1b[2J"),
        "best": float("inf"),
        "loop": loop,
        "seeds": list(range(625)),
        "trap": Trap(),
    }
    torch.save(saved, tmp_path / "file.pt", _use_new_zipfile_serialization=zipped)
    report, text = inspect(tmp_path / "file.pt")
    assert text.split("views\n")[0].splitlines() == [
        "dict of 6",
        "  model: dict of 1",
        "    w: float32 [2, 3]",
        "  args: argparse.Namespace",
        "    lr: 0.5",
        r"    name: a\x1b[2J",
        "  best: inf",
        "  loop: list of 2",
        "    0: 1",
        "    1: list of 2, the same as loop",
        "  seeds: list of 625",
        "  trap: posix.mkdir",
        f"    0: {tmp_path}/sprung",
    ]
    assert report["tree"]["children"][0]["children"] == [
        {"key": "w", "type": "tensor", "dtype": "float32", "shape": [2, 3]}
    ]
    assert not (tmp_path / "sprung").exists()


def test_tree_of_a_safetensors_file(inspect, tmp_path):
    save_file({"w": torch.zeros(4, 2, dtype=torch.bfloat16)}, tmp_path / "model.safetensors")
    assert inspect(tmp_path / "model.safetensors")[1].startswith("dict of 1\n  w: bfloat16 [4, 2]\nviews\n")


@pytest.mark.parametrize("command", ["inspect", "verify"])
@pytest.mark.parametrize(("name", "cause"), [("latest", "global_step7"), ("model.safetensors", "config.json")])
def test_says_why_a_source_has_no_checkpoint(ckptfs, tmp_path, command, name, cause):
    if name == "latest":
        (tmp_path / name).write_text(cause)
    else:
        save_file({"w": torch.zeros(4, 2)}, tmp_path / name)
    assert cause in ckptfs.run(command, tmp_path, status=1).stderr


def test_finds_a_hidden_tag_that_the_tracker_names(inspect, tmp_path):
    Gpt().save_tag(tmp_path, 2, tag=".tag")
    assert inspect(tmp_path)[0]["tags"] == [".tag"]


def test_refuses_what_is_no_checkpoint(ckptfs, tmp_path):
    (tmp_path / "notes.pt").write_text("not a checkpoint")
    for path, words in [(tmp_path, "no checkpoint"), (tmp_path / "notes.pt", "notes.pt"), ("absent", "absent")]:
        result = ckptfs.run("inspect", "--json", path, status=1)
        assert words in result.stderr and not result.stdout
