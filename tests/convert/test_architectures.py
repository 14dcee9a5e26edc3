"""An architecture is one file of data. transformers and Megatron-LM judge the one in docs/rules.md."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, Phi3Config

from convert.test_megatron import assert_runs_in_megatron
from convert.test_sources import edit_json
from convert.tiny import LLAMA, assert_logits, logits, opened, randomize, saved, tiny
from support.docs import code_blocks
from support.models import shard_name
from support.mounts import REPOSITORY, contents
from support.trees import assert_same, load

FUSED = next(json.loads(block) for block in code_blocks("rules.md", "json") if '"fused-llama"' in block)


@pytest.fixture
def rules(tmp_path):
    def write(content):
        (tmp_path / "rules.json").write_text(json.dumps(content))
        return tmp_path / "rules.json"

    return write


@pytest.fixture(scope="module")
def phi3(tmp_path_factory):
    config = Phi3Config(vocab_size=102, pad_token_id=0, eos_token_id=2, **LLAMA)
    model = randomize(AutoModelForCausalLM.from_config(config))
    folder = saved(model, tmp_path_factory.mktemp("phi3"))
    edit_json(folder / "config.json", model_type="fused")
    return model, folder


def test_it_converts_in_both_frameworks(ckptfs, megatron, phi3, rules):
    model, source = phi3
    ckptfs.refuses(source, "fused", **{"as": "megatron"})
    given = {"rules": rules(FUSED), "strict": "on"}
    there = ckptfs.mount(source, mp=2, dialect="local", **given, **{"as": "megatron"})
    assert_runs_in_megatron(megatron, there, 2, model)
    llama = opened(ckptfs.mount(source, **given, **{"as": "hf"}))
    assert llama.config.model_type == "llama"
    assert_logits(logits(llama), logits(model))


def test_a_fused_tensor_is_cut_as_its_members_are(ckptfs, phi3, rules):
    model, source = phi3
    layer = model.model.layers[1]
    weights = load(ckptfs.mount(source, mp=2, rules=rules(FUSED), strict="on") / shard_name(1))["module"]
    for name, sections in ("self_attn.qkv_proj", [48, 16, 16]), ("mlp.gate_up_proj", [72, 72]):
        expected = torch.cat([rows.chunk(2)[1] for rows in layer.get_submodule(name).weight.data.split(sections)])
        assert_same(weights[f"model.layers.1.{name}.weight"], expected)
    ckptfs.refuses(source, "2 key-value heads", mp=3, rules=rules(FUSED))


def with_qkv(**changes):
    qkv, mlp = FUSED["hf"]["names"]
    return FUSED | {"hf": FUSED["hf"] | {"names": [qkv | changes, mlp]}}


def test_one_group_is_cut_in_sections(ckptfs, phi3, rules):
    plain = contents(ckptfs.export(phi3[1], mp=2, rules=rules(FUSED)))
    assert contents(ckptfs.export(phi3[1], mp=2, rules=rules(with_qkv(groups=1)))) == plain


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"groups": 2}, "2 groups"), ({"holds": [f"layers.{{layer}}.{part}.*" for part in "kvq"]}, "2 key-value heads")],
)
def test_no_group_or_head_of_a_fused_tensor_is_divided(ckptfs, phi3, rules, changes, words):
    ckptfs.refuses(phi3[1], words, mp=3, rules=rules(with_qkv(**changes)))


def test_it_is_written_where_it_fits_best(ckptfs, tmp_path, rules):
    """Of the dense architectures with RMSNorm and biases, only this one lets part of a head rotate."""
    partial = FUSED | {
        "settings": {"rotary_fraction": None},
        "hf": FUSED["hf"] | {"keys": {"partial_rotary_factor": "rotary_fraction"}},
    }
    source = ckptfs.export(
        saved(tiny("llama", attention_bias=True, mlp_bias=True), tmp_path / "src"),
        dialect="local",
        **{"as": "megatron"},
    )
    shard = source / "release/mp_rank_00/model_optim_rng.pt"
    state = load(shard)
    state["args"].rotary_percent = 0.5
    torch.save(state, shard)
    ckptfs.refuses(source, "rotary_fraction=0.5", **{"as": "hf"})
    view = ckptfs.mount(source, rules=rules(partial), strict="on", **{"as": "hf"})
    config = json.loads((view / "config.json").read_text())
    assert (config["model_type"], config["partial_rotary_factor"]) == ("fused", 0.5)


def test_it_takes_a_model_type_from_a_built_in_one(ckptfs, phi3, rules, tmp_path):
    source = saved(phi3[0], tmp_path / "src")
    assert contents(ckptfs.export(source, mp=2))
    mine = with_qkv(groups=3)
    ckptfs.refuses(source, "3 groups", mp=2, rules=rules(mine | {"hf": mine["hf"] | {"model_type": "phi3"}}))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architecture": "llama"}, ["llama is built in"]),
        ({"extends": "lama"}, ['no architecture "lama"', "llama"]),
        ({"extends": "fused-llama"}, ['no architecture "fused-llama"']),
        ({"layer_tensors": {"new.weight": {"hf": "new.weight"}}}, ['"shape" is missing']),
        ({"layer_tensors": {"new.weight": {"shape": "[heads]"}}}, ['"axis"', '"copies"']),
        ({"layer_tensors": {"new.weight": {"shape": "heads", "copies": "equal"}}}, ["a shape such as"]),
        ({"layer_tensors": {"k.weight": {"shape": "[heads, heads]", "copies": "equal"}}}, ["cut differently"]),
        ({"layer_tensors": {"down.weight": {"axis": 0}}}, ['"shape" is missing']),
        ({"layer_tensors": {"down.weight": {"shape": "[heads]", "axis": 5}}}, ["an axis of its shape"]),
        ({"layer_tensors": {"down.weight": {"megatron": "down.weight"}}}, ['the section "megatron"']),
        ({"hf": FUSED["hf"] | {"facts": {"norm_esp": 1}}}, ["norm_esp", "spelling"]),
        ({"hf": FUSED["hf"] | {"absent": {"rms_norm_esp": 1}}}, ['"rms_norm_esp"', 'nearest is "rms_norm_eps"']),
        ({"hf": FUSED["hf"] | {"absent": {"ffn_dim": 1}}}, ['"ffn_dim" is not read']),
        ({"hf": FUSED["hf"] | {"reads": "head_dim hiden_act"}}, ['"hiden_act"', 'nearest is "hidden_act"']),
        ({"settings": {"window": "widow"}}, ["no fact `widow`"]),
        ({"hf": {"model_type": "phi3"}}, ['"class" is missing']),
        ({"hf": {"harmless": "note"}}, ['"model_type" is missing']),
    ],
)
def test_a_mistake_is_named(ckptfs, phi3, rules, changes, words):
    ckptfs.refuses(phi3[1], "rules.json", *words, rules=rules(FUSED | changes), mp=2, strict="on")


@pytest.mark.parametrize(
    ("group", "nearest"), [({"in": "arsg", "harmless": "team"}, "args"), ({"in": "args", "keys": "swigul"}, "swiglu")]
)
def test_a_misspelt_allow_list_is_named(ckptfs, phi3, rules, group, nearest):
    ckptfs.refuses(phi3[1], "rules.json:1", f'nearest is "{nearest}"', rules=rules({"convert": {"settings": [group]}}))


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"harmless": "resid_pdorp embd_pdrop"}, "resid_pdrop"),
        ({"harmless": "embd_pdrop", "only": {"resid_pdorp": 0.5}}, "resid_pdrop"),
        ({"keys": {"resid_pdrop": "residual_scael"}}, "residual_scael"),
    ],
)
def test_a_name_that_no_rule_can_confirm_shows_on_a_source(ckptfs, phi3, rules, tmp_path, changes, word):
    source = saved(phi3[0], tmp_path / "src")
    edit_json(source / "config.json", model_type="fused", resid_pdrop=0.5)
    ckptfs.refuses(source, word, rules=rules(FUSED | {"hf": FUSED["hf"] | changes}), strict="on", **{"as": "megatron"})


def test_the_built_in_files_pass_the_same_check(ckptfs, phi3, rules):
    folder = REPOSITORY / "reshard/rules"
    for path in sorted([*folder.glob("architectures/*.json"), *folder.glob("settings/*.json")]):
        content = json.loads(path.read_text())
        content["architecture" if "architecture" in content else "family"] = "copy"
        if content.pop("abstract", False) and "hf" in content:
            content["hf"] |= {"model_type": "copy", "class": "Copy"}
        result = ckptfs.run("inspect", phi3[1], *ckptfs.options(rules=rules(content)), status=None)
        assert "the nearest is" not in result.stderr + result.stdout, path.name


def test_a_job_is_told_the_flag_that_its_checkpoint_does_not_restore(ckptfs, tmp_path):
    report = ckptfs.run("inspect", saved(tiny("qwen3"), tmp_path), "-o", "as=megatron").stdout
    assert "--qk-layernorm" in report


@pytest.mark.parametrize("target", ["llama", "deepspeed"])
def test_a_target_without_the_architecture_is_refused(ckptfs, tmp_path, target):
    ckptfs.refuses(saved(tiny("qwen3", head_dim=8), tmp_path), "qk_norm=true", **{"as": target})


def test_a_config_of_another_architecture_is_refused(ckptfs, tmp_path):
    folders = {kind: saved(tiny(kind, head_dim=8), tmp_path / kind) for kind in ("llama", "qwen3")}
    for kind, other, target, words in [
        ("llama", "qwen3", "megatron", ["qk_norm"]),
        ("llama", "qwen3", "llama", ["qk_norm"]),
        ("qwen3", "llama", "megatron", ["qk_norm"]),
    ]:
        source = ckptfs.export(folders[kind], **{"as": target})
        ckptfs.refuses(source, *words, config=folders[other], **{"as": "hf"})


def test_a_setting_that_the_architecture_forbids_is_refused(ckptfs, tmp_path):
    """Qwen3 has no such model, and no other architecture has its norms."""
    source = ckptfs.export(saved(tiny("qwen3"), tmp_path), **{"as": "megatron"})
    shard = source / "release/mp_rank_00/model_optim_rng.pt"
    state = load(shard)
    state["args"].window_size = (3, 0)
    torch.save(state, shard)
    ckptfs.refuses(source, "window=4", **{"as": "hf"})


def test_packed_weights_do_not_hide_the_architecture(ckptfs, tmp_path):
    source = ckptfs.export(saved(tiny("qwen3"), tmp_path), quant="row4", **{"as": "megatron"})
    assert opened(ckptfs.mount(source, **{"as": "hf"})).config.model_type == "qwen3"
