"""ckptfs verify."""

import os
import pickle
import re
from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from layout.megatron_models import Job, Megatron, shard_path
from layout.pipeline_models import Pipe
from layout.test_megatron_state import WIDE, Distributed
from layout.test_megatron_state import Training as MegatronTraining
from optimizer.made_up import Training, save
from support.damage import flipped, records, storages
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


def test_a_doubt_is_a_warning_or_under_strict_a_finding(ckptfs, findings, tmp_path):
    sound, twins = MODEL.save(tmp_path / "sound", 2), MODEL.save(tmp_path / "twins", 2)
    (twins / shard_name(1)).write_bytes((twins / shard_name(0)).read_bytes())
    doubt = f"{shard_name(1)} has the same weights as {shard_name(0)}"
    assert doubt in ckptfs.run("verify", twins).stderr and doubt in ckptfs.run("verify", twins, twins).stderr
    assert any(line.startswith(doubt) for line in findings(twins, strict="on"))
    assert any(line.startswith(f"in B, {doubt}") for line in findings(sound, twins, strict="on"))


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
    "name", ["step1/pytorch_model.bin", "ema.pt", "best/deep/last.ckpt", "step1/random_states_0.pkl", ".old/blob"]
)
def test_finds_damage_in_every_record_of_a_file_that_passes_through(findings, tmp_path, name):
    path = MODEL.save_tag(tmp_path, 2, tag="step1") / name
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"weight": torch.ones(100)}, tmp_path / "saved")
    (tmp_path / "saved").rename(path)
    assert findings(tmp_path) == []
    for record in records(path):
        with flipped(record):
            (finding,) = findings(tmp_path)
        assert f"{record.name} of {name} is damaged" in finding


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_finds_damage_in_a_distributed_checkpoint_that_is_no_tag(findings, tmp_path):
    dcp.save({"weight": torch.ones(100)}, checkpoint_id=MODEL.save_tag(tmp_path, 2) / ".previous")
    assert findings(tmp_path) == []
    with flipped(*storages(tmp_path / ".previous")):
        (finding,) = findings(tmp_path)
    assert ".previous/__0_0.distcp (weight, at byte 0) is damaged" in finding


def test_a_single_infinite_number_in_a_file_that_passes_through_is_no_finding(findings, tmp_path):
    path = MODEL.save_tag(tmp_path, 2) / "last.ckpt"
    torch.save({"best_score": torch.tensor(torch.inf), "weight": torch.tensor([1, torch.inf])}, path)
    assert findings(tmp_path) == ["weight of last.ckpt has 0 NaN and 1 infinite values among 2"]


def test_other_files_are_findings_only_if_they_should_hold_tensors(findings, tmp_path):
    other = MODEL.save_tag(tmp_path, 2) / "other"
    other.mkdir()
    (other / "tokens.bin").write_bytes(bytes(1000))
    (other / "history.pt").write_bytes(pickle.dumps([1.5]))
    (other / "._weights.pt").write_bytes(b"\0\5\26\7")
    torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save(other / "program.pt")
    save_file({"weight": torch.ones(100)}, other / "weights.safetensors")
    torch.save(torch.ones(100), other / "legacy.bin", _use_new_zipfile_serialization=False)
    torch.save(torch.ones(100), other / "zipped.bin")
    assert findings(tmp_path) == []
    damaged = ["legacy.bin", "program.pt", "training_args.bin", "weights.safetensors", "zipped.bin"]
    (other / "training_args.bin").write_bytes(bytes(1000))
    for name in damaged:
        os.truncate(other / name, (other / name).stat().st_size - 30)
    assert [line.split()[0] for line in findings(tmp_path)] == [f"other/{name}" for name in damaged]


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("groups", [[0, 1], [1]], ids=["every group", "one group"])
@pytest.mark.parametrize("place", [0, 2])
def test_names_a_zero_file_from_another_step(findings, tmp_path, stage, groups, place):
    files, name = Training().zero_files(2, 3, stage), f"zero_pp_rank_{place}_mp_rank_00_optim_states.pt"
    inner = files[name]["optimizer_state_dict"]["base_optimizer_state" if stage == 2 else "optimizer_state_dict"]
    for group in groups:
        inner["state"][group]["step"] -= 1
    (finding,) = findings(save(tmp_path, files))
    assert name in finding and "step" in finding


def test_names_a_model_file_of_zero_3_from_another_step(findings, tmp_path):
    files, name = Training().zero_files(1, 3, stage=3), f"zero_pp_rank_2_{shard_name(0)}"
    files[name] = files[name] | {"iteration": 99}
    (finding,) = findings(save(tmp_path, files))
    assert name in finding and "do not belong together" in finding


def test_names_a_stage_whose_optimizer_is_at_another_step(findings, tmp_path):
    job = Job(pp=3)
    stale = shard_path(MegatronTraining(Megatron(), 12).save(tmp_path, job), job, stage=0)
    assert findings(tmp_path) == []
    state = load(stale)
    for group in state["optimizer"]["optimizer"]["param_groups"]:
        group["step"] = 99
    torch.save(state, stale)
    (finding,) = findings(tmp_path)
    assert re.search(f"{stale.parent.name}/{stale.name} is at step 99, .* at step 100", finding)


def test_master_weights_show_a_file_of_another_save_that_records_no_step(findings, tmp_path):
    job = Job(mp=2)
    training = Distributed(Megatron(layers=2, **WIDE), 13)
    training.save(tmp_path, job)
    assert findings(tmp_path) == []  # these master weights are unrelated to the weights on every rank
    stale = shard_path(tmp_path, job, 1).with_name("distrib_optim.pt")
    for rank in range(2):
        state = load(shard_path(tmp_path, job, rank))
        state["model"] |= {name: t.bfloat16() for name, t in training.tensors(job, (rank, 0, 0), "param").items()}
        torch.save(state, shard_path(tmp_path, job, rank))
    assert findings(tmp_path) == []
    buffers = load(stale)
    next(iter(buffers[0].values()))["param"] += 0.01
    torch.save(buffers, stale)
    (finding,) = findings(tmp_path)
    assert finding.startswith(f"the weights in {stale.parent.relative_to(tmp_path)}/")


class Drifted(Training):
    """Differs from its base in the second moment of one weight."""

    def tensor(self, slot, name, mp, rank):
        return super().tensor(slot, name, mp, rank) + (slot == "exp_avg_sq" and name == DENSE)


def save_distributed(folder, training):
    names = [name for group in training.groups() for name in group]
    state = {name: {slot: training.tensor(slot, name, 1, 0) for slot in ("exp_avg", "exp_avg_sq")} for name in names}
    state = {name: moments | {"step": torch.tensor(7.0)} for name, moments in state.items()}
    dcp.save(training.model.state(1, 0) | {"optimizer": {"state": state}}, checkpoint_id=folder)
    return folder


FORMS = {
    "ZeRO 2": lambda folder, training: save(folder, training.zero_files(3, 2)),
    "fused": lambda folder, training: save(folder, training.files(training.fused, 4)),
    "plain": lambda folder, training: save(folder, training.files(training.plain, 1)),
    "distributed": save_distributed,
}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("form", FORMS)
def test_compares_optimizer_state_across_sizes_and_forms(findings, tmp_path, form):
    options = Training().options | {"optimizer": "keep"}
    a = save(tmp_path / "a", Training().zero_files(2, 3))
    same, other = FORMS[form](tmp_path / "same", Training()), FORMS[form](tmp_path / "other", Drifted())
    masters = ["the master copy of the optimizer is only in A"] * (form in ("plain", "distributed"))
    assert findings(a, same, **options) == masters
    assert findings(a, other, **options) == [
        *masters,
        f"exp_avg_sq of {DENSE} differs in 2304 of 2304 values, by up to 1",
    ]
    assert findings(a, other, **Training().options) == []


def test_compares_megatrons_optimizers_across_stages(findings, tmp_path):
    model = Megatron(layers=2, **WIDE)
    a = Distributed(model, 13).save(tmp_path / "a", Job(mp=2, pp=2))
    assert findings(a, Distributed(model, 13).save(tmp_path / "b", Job()), optimizer="keep") == []
    plain = MegatronTraining(model, 13).save(tmp_path / "plain", Job(pp=2))
    assert findings(a, plain, optimizer="keep") == ["exp_avg_sq of the optimizer is only in A"]


def test_compares_optimizer_state_across_names(findings, tmp_path):
    arguments = {"max_position_embeddings": 8, "ffn_hidden_size": 48, "norm_epsilon": 1e-5, "bias_gelu_fusion": True}
    a, b = (
        MegatronTraining(Megatron(names, layers=1, args=arguments), 12).save(tmp_path / names, Job(mp=mp))
        for names, mp in [("legacy", 2), ("local", 1)]
    )
    assert findings(a, b, optimizer="keep") == []
    state = load(shard_path(b, Job()))
    state["optimizer"]["optimizer"]["state"][1]["exp_avg"][0, 0] += 2
    torch.save(state, shard_path(b, Job()))
    (finding,) = findings(a, b, optimizer="keep")
    assert re.fullmatch(r"exp_avg of \S*position\S* differs in 1 of 192 values, by up to 2", finding)


def test_optimizer_state_that_is_missing_later_or_unreadable(ckptfs, findings, tmp_path):
    training = Training()
    files = training.files(training.plain, 1)
    a, bare = save(tmp_path / "a", files), training.model.save(tmp_path / "bare", 1)
    assert findings(bare, a, optimizer="keep") == ["optimizer state is only in B"]
    assert "optimizer=keep" in ckptfs.run("verify", bare, bare, "-o", "optimizer=keep").stderr
    assert len(findings(bare, bare, optimizer="keep", strict="on")) == 1

    state = files[shard_name(0)]["optimizer"]["state"]
    state[0]["step"] += 1
    b = save(tmp_path / "b", files)
    assert findings(a, b, optimizer="keep") == ["the optimizer is at step 7 in A but at step 8 in B"]
    state[0]["exp_avg_sq"] = torch.ones(3)
    assert findings(save(b, files)) == []
    assert "without optimizer=keep" in ckptfs.run("verify", a, b, "-o", "optimizer=keep", status=1).stderr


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


def test_a_draft_model_does_not_stand_for_an_unknown_model_around_it(ckptfs, findings, tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    for root in a, b:
        MODEL.save(root / "draft", 1)
        (root / "config.json").write_text('{"model_type": "novel"}')
        save_file({"weight": noise(root.name, 9)}, root / "model.safetensors")
    assert "draft/ is another one inside it" in ckptfs.run("verify", a, b, status=1).stderr
    assert findings(a / "draft", b / "draft") == []
    report = ckptfs.run("inspect", a)
    assert "draft/, which lies inside a model" in report.stdout + report.stderr


def test_wrong_calls_and_refusals(ckptfs, tmp_path):
    source = MODEL.save(tmp_path / "a", 1)
    assert "second checkpoint" in ckptfs.run("verify", source, "-b", "heads=2", status=2).stderr
    assert "heads" in ckptfs.run("verify", source, source, "-b", "haeds=2", status=2).stderr
    (tmp_path / "empty").mkdir()
    for paths in ([tmp_path / "empty"], [source, tmp_path / "empty"]):
        assert "no checkpoint" in ckptfs.run("verify", *paths, status=1).stderr
