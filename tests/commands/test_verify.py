"""ckptfs verify."""

import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from layout.megatron_models import Job, Megatron
from layout.pipeline_models import Pipe
from optimizer.made_up import Training, save
from support.models import Gpt, noise, save_files, shard_name
from support.trees import load

MODEL = Gpt(layers=1, head="tied")
DENSE = "transformer.layers.0.attention.dense.weight"
NORM = "transformer.final_layernorm.weight"


@pytest.fixture
def findings(ckptfs):
    def run(*arguments, **options):
        result = ckptfs.run("verify", *arguments, *ckptfs.options(**options), status=None)
        assert result.stdout, result.stderr
        *lines, summary = result.stdout.splitlines()
        assert (result.returncode, summary.startswith("ok")) == ((1, False) if lines else (0, True)), result
        return lines

    return run


def flip_a_bit(path, tensor):
    data = bytearray(path.read_bytes())
    data[data.index(tensor.numpy().tobytes())] ^= 1
    path.write_bytes(data)


def test_finds_damage_in_every_tag_and_record(findings, tmp_path):
    model = replace(MODEL, extra={"ema": noise("ema", 9)})
    for tag in ("old", "new"):
        model.save_tag(tmp_path, 2, tag=tag)
    assert findings(tmp_path) == []
    flip_a_bit(tmp_path / "old" / shard_name(0), model.shard(2, 0)[DENSE])
    flip_a_bit(tmp_path / "old" / shard_name(1), model.extra["ema"])
    flip_a_bit(tmp_path / "new" / shard_name(1), model.weights[NORM])  # a copy that no view would read
    found = findings(tmp_path)
    assert all("CRC" in line for line in found)
    files = sorted(re.search(r"\w+/mp_rank_\d+", line)[0] for line in found)
    assert files == ["new/mp_rank_01", "old/mp_rank_00", "old/mp_rank_01"]


def test_finds_values_that_are_not_finite(findings, tmp_path):
    states = replace(MODEL, extra={"ema": torch.tensor([1, -torch.inf])}).states(2)
    states[1]["module"][DENSE][0, :3] = torch.tensor([torch.nan, torch.nan, torch.inf])
    assert findings(save_files(tmp_path / "tag", states)) == [
        f"{DENSE} of tag/ has 2 NaN and 1 infinite values among 2304",
        *(f"ema of {shard_name(rank)} has 0 NaN and 1 infinite values among 2" for rank in range(2)),
    ]


@pytest.mark.parametrize("write", [torch.save, save_file])
def test_every_floating_type_of_one_file(findings, tmp_path, write):
    values = torch.ones(600_000)  # several chunks
    values[[0, 300_000, -1]] = torch.tensor([torch.nan, -torch.inf, torch.nan])
    tensors = {
        name: values.to(getattr(torch, name))
        for name in ("float64", "float32", "float16", "bfloat16", "float8_e5m2", "float8_e4m3fn")
    }
    path = tmp_path / ("all.pt" if write is torch.save else "all.safetensors")
    write(tensors | {"integers": torch.full((4,), -1)}, path)
    assert sorted(findings(path)) == sorted(
        f"{name} of {path} has {t.float().isnan().sum()} NaN and {t.float().isinf().sum()} infinite values among 600000"
        for name, t in tensors.items()
    )


@pytest.mark.parametrize("zipped", [True, False], ids=["with CRCs", "without"])
def test_finds_every_replica_that_differs(findings, tmp_path, zipped):
    states = MODEL.states(2)
    for name in (NORM, "position_embeddings.weight"):
        states[1]["module"][name].view(-1)[5] += 1
    found = "\n".join(findings(save_files(tmp_path, states, _use_new_zipfile_serialization=zipped)))
    assert NORM in found and "position_embeddings.weight" in found
    assert findings(tmp_path, replicas="first") == []


def test_a_bad_tag_does_not_hide_the_others(findings, tmp_path):
    MODEL.save_tag(tmp_path, 4, tag="a")
    (tmp_path / "a" / shard_name(1)).unlink()
    flip_a_bit(MODEL.save(tmp_path / "b", 1) / shard_name(0), MODEL.weights[DENSE])
    (tmp_path / "latest").write_text("c")
    tracker, missing, damaged = findings(tmp_path)
    assert '"c"' in tracker and f"a/{shard_name(1)}" in missing and "CRC" in damaged


@pytest.mark.parametrize("versions", [(0, 0), (0, 2), (1, 0), (3, 1)])
def test_the_same_model_at_other_sizes_padding_and_qkv_layout(findings, tmp_path, versions):
    model = replace(MODEL, vocab=90, vocab_multiple=16)
    a = replace(model, version=versions[0]).save(tmp_path / "a", 3)
    b = replace(model, version=versions[1], head=None).save_tag(tmp_path / "b", 4)
    assert findings(a, b, heads=12) == findings(b, a, heads=12) == []


def test_a_wrong_qkv_layout_is_another_model(ckptfs, findings, tmp_path):
    a = MODEL.save(tmp_path / "a", 2)
    states = replace(MODEL, version=2).states(2)
    for state in states:
        del state["checkpoint_version"]
    b = save_files(tmp_path / "b", states)
    assert [line.split()[0].split(".", 3)[3] for line in findings(a, b)] == [
        "attention.query_key_value.weight",
        "attention.query_key_value.bias",
    ]
    assert findings(a, b, "--second", "qkv=interleaved", heads=12) == []
    assert "heads=" in ckptfs.run("verify", a, b, "--second", "qkv=interleaved", status=1).stderr


def test_names_what_differs_and_by_how_much(findings, tmp_path):
    a, b = replace(MODEL), replace(MODEL, positions=4)
    a.weights[DENSE][7, 40:42], b.weights[DENSE][7, 40:42] = 1, torch.tensor([1.25, 0.5])
    a.weights[NORM][:2], b.weights[NORM][:2] = torch.tensor([0.0, torch.nan]), torch.tensor([-0.0, torch.nan])
    del a.weights["transformer.final_layernorm.bias"]
    assert findings(a.save(tmp_path / "a", 1), b.save(tmp_path / "b", 6)) == [
        "transformer.final_layernorm.bias is only in B",
        "position_embeddings.weight has shape [8, 48] in A but [4, 48] in B",
        f"{DENSE} differs in 2 of 2304 values, by up to 0.5",
    ]


def test_rows_pass_for_padding_if_zero_or_beyond_the_vocabulary(findings, tmp_path):
    short, long = replace(MODEL, head=None), replace(MODEL, head=None)
    short.weights["word_embeddings.weight"] = long.weights["word_embeddings.weight"][:90]
    a, b = short.save(tmp_path / "a", 1), long.save(tmp_path / "b", 2)
    (finding,) = findings(a, b)
    assert "6 more rows in B" in finding and "vocab=" in finding
    assert findings(a, b, vocab=90) == []
    assert "has shape [90, 48] in A" in findings(a, b, vocab=93)[0]


def test_types_compare_by_value(ckptfs, findings, tmp_path):
    source = MODEL.save(tmp_path, 2)
    assert findings(source, ckptfs.mount(source, mp=3, dtype="fp32")) == []
    rounded = ckptfs.export(source, mp=1, dtype="bf16")
    whole = MODEL.weights[DENSE].float()
    error = (whole - whole.bfloat16().float()).abs()
    expected = f"{DENSE} differs in {error.count_nonzero()} of 2304 values, by up to {error.max():.3g}"
    assert f"{expected} (float16 against bfloat16)" in findings(source, rounded)
    assert findings(source, rounded, dtype="bf16") == []


def test_equal_integers_with_other_scales_are_another_model(ckptfs, findings, tmp_path):
    a = ckptfs.export(MODEL.save(tmp_path / "whole", 1), mp=2, quant="int8")
    states = [load(a / shard_name(rank)) for rank in range(2)]
    assert findings(a, save_files(tmp_path / "same", states)) == []
    states[1]["quant_scales"][0, 2, 5] *= 2
    (finding,) = findings(a, save_files(tmp_path / "other", states))
    assert finding.startswith("quant_scales of rank 1 differs in 1 of")


def test_reads_optimizer_state(findings, tmp_path):
    files = Training().zero_files(2, 3)
    assert findings(save(tmp_path, files)) == []
    name = "zero_pp_rank_1_mp_rank_01_optim_states.pt"
    files[name]["optimizer_state_dict"]["single_partition_of_fp32_groups"][0][3] = torch.nan
    (finding,) = findings(save(tmp_path, files))
    assert f"single_partition_of_fp32_groups.0 of {name} has 1 NaN" in finding


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((Megatron(), Job(mp=3, pp=2)), (Megatron(), Job(mp=4, pp=3, vpp=2))),
        ((Megatron(), Job()), (Megatron(), Job(pp=2))),
        ((Megatron(experts=4), Job(ep=2)), (Megatron(experts=4), Job(mp=2, pp=2, ep=4))),
        ((Pipe("bloom"), 2, 1), (Pipe("bloom"), 1, 2)),
    ],
    ids=["stages", "tied head", "experts", "layer files"],
)
def test_the_same_model_in_other_stages(findings, tmp_path, first, second):
    a, b = tmp_path / "a", tmp_path / "b"
    for folder, (model, *sizes) in {a: first, b: second}.items():
        model.save(folder, *sizes)
    assert findings(a) == findings(b) == findings(a, b) == findings(b, a) == []


def test_across_families(ckptfs, findings, tmp_path):
    model = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=50,
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
        )
    )
    model.save_pretrained(tmp_path / "hf")
    converted = [ckptfs.export(tmp_path / "hf", mp=2, **{"as": family}) for family in ("megatron", "llama")]
    assert findings(*converted) == findings(tmp_path / "hf") == []
    model.model.layers[1].self_attn.k_proj.weight.data[3, 3] += 2
    model.save_pretrained(tmp_path / "changed")
    for other in converted:
        assert findings(tmp_path / "hf", other) == []
        (finding,) = findings(tmp_path / "changed", other)
        assert re.fullmatch(r"\S*1\.\S* differs in 1 of 512 values, by up to 2", finding)
    refusal = ckptfs.run("verify", tmp_path / "hf", MODEL.save(tmp_path / "glm", 1), status=1).stderr
    assert "compared only by converting" in refusal


def test_wrong_calls_and_refusals(ckptfs, tmp_path):
    source = MODEL.save(tmp_path / "a", 1)
    assert "second checkpoint" in ckptfs.run("verify", source, "-b", "heads=2", status=2).stderr
    assert "heads" in ckptfs.run("verify", source, source, "-b", "haeds=2", status=2).stderr
    (tmp_path / "empty").mkdir()
    for paths in ([tmp_path / "empty"], [source, tmp_path / "empty"]):
        assert "no checkpoint" in ckptfs.run("verify", *paths, status=1).stderr
