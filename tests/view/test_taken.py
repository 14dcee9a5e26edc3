"""Each option is applied to every model in the source, or is named as not applied."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from convert.tiny import saved, tiny
from layout.megatron_models import Job, Megatron
from support.models import Gpt, noise, save_files, shard_name
from support.mounts import listing
from support.trees import assert_same, load


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    saved(tiny("llama", vocab_size=96), folder / "llama")
    Megatron(layers=2).save(folder / "megatron", Job(mp=2))
    Gpt().save(folder / "deepspeed", 2)
    save_files(folder / "no_dp", ({"module": Gpt().shard(2, rank), "iteration": 1} for rank in range(2)))
    return folder


@pytest.fixture
def llama(sources, tmp_path):
    return shutil.copytree(sources / "llama", tmp_path / "llama")


def assert_doubt(ckptfs, source, text, **options):
    """A mount warns of it, inspect lists it, and under strict=on both refuse."""
    assert any(
        line.startswith("ckptfs: warning: ") and text in line
        for line in ckptfs.mount(source, **options).log().splitlines()
    )
    ckptfs.refuses(source, text, strict="on", **options)
    for strict in ("off", "on"):
        report = json.loads(ckptfs.run("inspect", "--json", source, *ckptfs.options(strict=strict, **options)).stdout)
        assert [doubt for doubt in report["doubts"] if text in doubt]
        assert (report["refusal"] is not None) == (strict == "on")


@pytest.mark.parametrize(
    ("source", "options", "text"),
    [
        ("llama", {"dp": 4}, "dp= is not applied"),
        ("megatron", {"dp": 2}, "dp= is not applied"),
        ("no_dp", {"dp": 2}, "dp= is not applied"),
        ("deepspeed", {"dp": 2, "ignore": "seed"}, "ignore= is not applied"),
        ("megatron", {"mp": 1, "qkv": "blocks"}, "qkv=blocks is not applied"),
        ("llama", {"mp": 2, "qkv": "interleaved"}, "qkv=interleaved is not applied"),
        ("llama", {"as": "megatron", "qkv": "blocks"}, "qkv=blocks is not applied"),
        ("deepspeed", {"mp": 2, "vocab_multiple": 128}, "vocab_multiple=128 is not applied"),
        ("llama", {"as": "hf", "vocab_multiple": 128}, "vocab_multiple=128 is not applied"),
        ("llama", {"as": "hf", "vocab": 90}, "may drop rows that were trained"),
        ("megatron", {"mp": 1, "vocab": 40}, "may drop rows that were trained"),
        ("megatron", {"mp": 1, "heads": 6}, "records heads=12"),
    ],
    ids=str,
)
def test_an_option_with_nothing_to_act_on_or_against_the_files_is_a_doubt(ckptfs, sources, source, options, text):
    assert_doubt(ckptfs, sources / source, text, **options)


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("llama", {"dp": 1, "pp": 1, "ep": 1, "dtype": "fp32", "optimizer": "drop"}),
        ("llama", {"as": "hf", "vocab_multiple": 32}),
        ("llama", {"as": "megatron", "vocab_multiple": 7}),
        ("llama", {"mp": 2, "dp": 4, "heads": 6, "kv_heads": 2, "vocab": 96}),
        ("megatron", {"mp": 1, "qkv": "interleaved", "replicas": "first", "unknown": "replicate"}),
        ("deepspeed", {"mp": 3, "dp": 4, "qkv": "interleaved", "heads": 12, "vocab": 90, "vocab_multiple": 7}),
    ],
    ids=str,
)
def test_an_option_that_is_applied_or_already_holds_is_no_doubt(ckptfs, sources, source, options):
    assert "warning" not in ckptfs.mount(sources / source, strict="on", **options).log()


@pytest.mark.parametrize("option", [{"dtype": "bf16"}, {"as": "megatron"}, {"mp": 2}], ids=str)
@pytest.mark.parametrize(
    "name", ["tower/model.safetensors", "extras/reward/pytorch_model.bin", "ema.pt", "optimized.pt"]
)
def test_weights_that_pass_through_are_a_doubt(ckptfs, llama, name, option):
    weights, path = {"mixer.weight": noise("mixer", 4, 4)}, llama / name
    path.parent.mkdir(parents=True, exist_ok=True)
    (save_file if name.endswith("safetensors") else torch.save)(weights, path)
    assert_doubt(ckptfs, llama, name, **option)
    assert (ckptfs.mount(llama, **option) / name).read_bytes() == path.read_bytes()


def test_a_model_that_is_named_like_the_newest_is_not_taken_for_its_tag(ckptfs, llama, tmp_path):
    shutil.copytree(llama, tmp_path / "models/model2")
    (tmp_path / "models/model1").mkdir()
    save_file({"mixer.weight": noise("mixer", 4, 4)}, tmp_path / "models/model1/model.safetensors")
    assert_doubt(ckptfs, tmp_path / "models", "model1/model.safetensors", dtype="bf16")


def test_weights_in_an_older_tag_are_named_when_it_is_opened(ckptfs, tmp_path):
    Gpt().save_tag(tmp_path, 2, "step1")
    Gpt().save_tag(tmp_path, 2, "step2")
    torch.save({"ema": {"weight": torch.ones(2, 2)}}, tmp_path / "step1/average.pt")
    mount = ckptfs.mount(tmp_path, mp=4, strict="on")
    Gpt().assert_shards(mount / "step2", 4)
    with pytest.raises(OSError, match="Input/output error"):
        load(mount / "step1" / shard_name(0))
    assert "mp= is not applied to step1/average.pt" in mount.errors()


def test_a_trainers_folder_raises_no_doubt_and_loses_only_its_optimizer(ckptfs, llama):
    state = {"state": {0: {"exp_avg": torch.ones(4, 4)}}, "param_groups": []}
    torch.save(state, llama / "optimizer.pt")
    torch.save({"cpu": torch.get_rng_state()}, llama / "rng_state.pth")
    torch.save({"step": 3, "losses": torch.ones(3)}, llama / "progress.pt")
    (llama / "tokens.bin").write_bytes(bytes(100))
    everything = listing(llama)
    assert listing(ckptfs.mount(llama, dtype="bf16", strict="on").path) == everything
    for options in ({"optimizer": "drop"}, {"as": "hf"}):
        mount = ckptfs.mount(llama, strict="on", **options)
        assert listing(mount.path) == [name for name in everything if name != "optimizer.pt"]
        assert_same(load_file(mount / "model.safetensors"), load_file(llama / "model.safetensors"), ordered=False)


@pytest.mark.parametrize(
    ("rules", "text"),
    [
        ({"facts": {"qkv_layout": "'interleaved'"}}, "the fact `qkv_layout`"),
        ({"facts": {"gpt_j_residual": True}}, "no rule of the family deepspeed reads"),
        ({"tensors": [{"match": "*.attention.dense.bais", "copies": "sum"}]}, "rules.json:1: this rule matches no"),
        ({"family": "mine", "extends": "deepspeed", "detect": "has('wte.weight')"}, "give family=mine"),
    ],
)
def test_a_slip_in_a_rules_file_is_a_doubt(ckptfs, sources, tmp_path, rules, text):
    (tmp_path / "rules.json").write_text(json.dumps(rules))
    assert_doubt(ckptfs, sources / "deepspeed", text, mp=1, rules=tmp_path / "rules.json")


def test_facts_that_rules_messages_or_the_code_read_are_no_doubt(ckptfs, sources, tmp_path):
    facts = {"by_heads": False, "qkv": "by_heads ? 'interleaved' : 'blocks'", "owner": "'us'", "padded_for_mp": 2}
    rules = {"facts": facts | {"norm_eps": 1e-5}, "notices": [{"that": False, "else": "ask {owner}"}]}
    (tmp_path / "rules.json").write_text(json.dumps(rules))
    Gpt().assert_shards(ckptfs.mount(sources / "deepspeed", mp=1, strict="on", rules=tmp_path / "rules.json").path, 1)
