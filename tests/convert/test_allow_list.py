"""The allow-lists know every setting of the projects that they cover, and name any other."""

import inspect
import json
import re
import shutil
import subprocess
import sys
import tomllib
from argparse import Namespace
from dataclasses import fields
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, GenerationConfig
from transformers.modeling_rope_utils import RopeParameters

import pretraining.models
from convert.test_llama import save_meta
from convert.test_pipelines import save_neox
from convert.test_sources import edit_json
from convert.tiny import CONFIGS, VOCAB, assert_logits, logits, opened, saved, tiny
from layout.modelscope_models import gpt3, gpt_moe
from support.mounts import REPOSITORY
from support.trees import load

AS_HF = {"as": "hf"}
HERE, RULES = Path(__file__).parent, REPOSITORY / "reshard/rules"
UPSTREAM = tomllib.loads((HERE / "upstream_settings.toml").read_text())


def listed(value):
    return [value] if isinstance(value, str) else value


def lineage(family):
    rules = json.loads(next(RULES.glob(f"*/{family}.json")).read_text())
    yield rules.get("convert", {})
    for base in listed(rules.get("extends", [])):
        yield from lineage(base)


def sections_for_transformers(architecture):
    """Those of an architecture and of its bases, in the form of a family's "convert"."""
    rules = json.loads((RULES / f"architectures/{architecture}.json").read_text())
    section = rules.get("hf", {})
    group = section | {"in": "config.json", "keys": [*section.get("keys", {}), *listed(section.get("reads", []))]}
    yield {"unmapped": section.get("unmapped", {}), "settings": [group]}
    for base in listed(rules.get("extends", [])):
        yield from sections_for_transformers(base)


def words(group, kind):
    return " ".join(listed(group.get(kind, []))).split()


def unlisted(names, family, configuration=None, sections=()):
    known = []
    for convert in [*sections, *lineage(family)]:
        known += convert.get("unmapped", {})
        for group in convert.get("settings", []):
            if configuration in (None, group["in"]):
                known += [*group.get("only", {}), *words(group, "keys"), *words(group, "harmless")]
    prefixes = [word for word in known if word.endswith("*")]
    return sorted(name for name in set(names) - set(known) if not any(fnmatchcase(name, p) for p in prefixes))


# ---- Every setting is on a list ----


@pytest.mark.parametrize("project", UPSTREAM)
def test_the_settings_of_a_project_with_no_package(project):
    assert unlisted(UPSTREAM[project]["names"].split(), UPSTREAM[project]["rules"]) == []


def test_the_settings_of_megatron_lm(ckptfs, tmp_path):
    model = tiny("llama")
    folder = ckptfs.export(saved(model, tmp_path), **{"as": "megatron"})
    flags = """
        --num-layers 4 --hidden-size 48 --ffn-hidden-size 72 --num-attention-heads 6 --group-query-attention
        --num-query-groups 2 --max-position-embeddings 32 --seq-length 32 --position-embedding-type rope
        --rotary-base 50 --normalization RMSNorm --norm-epsilon 1e-3 --swiglu --disable-bias-linear
        --untie-embeddings-and-output-weights --micro-batch-size 1 --tokenizer-type NullTokenizer --vocab-size 100
    """
    command = [sys.executable, HERE / "megatron_args.py", *folder.rglob("*.pt"), *flags.split()]
    job = subprocess.run(command, capture_output=True, text=True, check=False)
    assert job.returncode == 0, job.stderr
    names = job.stdout.splitlines()[-1].split()
    assert {"attn_logit_softcapping", "softmax_scale", "data_parallel_size"} <= set(names)
    assert unlisted(names, "megatron") == []
    assert_logits(logits(opened(ckptfs.mount(folder, vocab=VOCAB, strict="on", **AS_HF))), logits(model))


@pytest.mark.parametrize("model_type", CONFIGS)
def test_the_settings_of_transformers(ckptfs, tmp_path, model_type):
    config = AutoConfig.for_model(model_type)
    sections = sections_for_transformers(model_type.replace("_", "-"))
    names = [*config.to_dict(), *config.attribute_map, *(field.name for field in fields(config))]
    assert unlisted([*names, *GenerationConfig._get_default_generation_params()], "hf", "config.json", sections) == []
    assert unlisted(RopeParameters.__annotations__, "hf", "rope_parameters") == []

    model = tiny(model_type)
    model.config.to_json_file(saved(model, tmp_path) / "config.json", use_diff=False)
    assert torch.equal(logits(opened(ckptfs.mount(tmp_path, strict="on", **AS_HF))), logits(model))


@pytest.mark.parametrize("model_type", pretraining.models.SETTINGS)
def test_the_settings_of_later_architectures(ckptfs, tmp_path, model_type):
    config = pretraining.models.build(model_type).config
    sections = sections_for_transformers(model_type.replace("_", "-"))
    assert unlisted([*config.to_dict(), *(field.name for field in fields(config))], "hf", "config.json", sections) == []
    config.to_json_file(pretraining.models.save(tmp_path, model_type) / "config.json", use_diff=False)
    ckptfs.mount(tmp_path, strict="on", format="torch_dist", **{"as": "megatron"})


def test_the_settings_of_modelscope():
    for config in gpt3.GPT3Config, gpt_moe.GPTMoEConfig:
        names = {*config().to_dict(), *inspect.signature(config.__init__).parameters} - {"self", "kwargs"}
        assert unlisted(names, "settings-modelscope", "config.json") == []


def test_the_settings_of_sat():
    source = (Path(find_spec("sat").origin).parent / "training/model_io.py").read_text()
    saving = re.search(r"def extract_model_specific_args_to_dump.*?return to_dump", source, re.DOTALL)[0]
    names = set(re.findall(r"'(\w+)'", saving))
    assert "layernorm_epsilon" in names
    assert unlisted(names - {"module", "transformer", "fake"}, "settings-sat") == []


def test_a_key_that_is_said_to_be_read_is_in_an_expression():
    files = [json.loads(path.read_text()) for path in RULES.glob("*/*.json")]
    groups = [group for rules in files for group in rules.get("convert", {}).pop("settings", [])]
    read = set(re.findall(r"[.'](\w+)'", json.dumps(files)))
    assert {key for group in groups for key in words(group, "keys")} <= read


# ---- What the lists do ----


@pytest.fixture(scope="module")
def originals(module_ckptfs, tmp_path_factory):
    hf = saved(tiny("llama"), tmp_path_factory.mktemp("hf"))
    return {"config.json": hf, "args": module_ckptfs.export(hf, **{"as": "megatron"})}


@pytest.fixture
def source_with(originals, tmp_path_factory):
    """A plain model, with more settings in the configuration of this name."""

    def make(configuration, **settings):
        folder = tmp_path_factory.mktemp("source")
        if configuration == "params.json":
            return save_meta(folder, 0, vocab_size=102, **settings)
        if configuration == "configs/":
            return save_neox(folder, tiny("gpt_neox"), **settings)
        shutil.copytree(originals["args" if configuration == "args" else "config.json"], folder, dirs_exist_ok=True)
        if configuration == "args":
            (shard,) = folder.rglob("*.pt")
            state = load(shard)
            torch.save(state | {"args": Namespace(**vars(state["args"]) | settings)}, shard)
        elif configuration == "rope_parameters":
            edit_json(folder / "config.json", rope_parameters={"rope_theta": 50.0} | settings)
        else:
            edit_json(folder / "config.json", **settings)
        return folder

    return make


@pytest.mark.parametrize("configuration", ["args", "config.json", "rope_parameters", "params.json", "configs/"])
def test_a_setting_of_a_fork_is_a_doubt(ckptfs, source_with, configuration):
    source = source_with(configuration, branch_gain=0.5, log_scale=True, off=False, zero=0.0, none=None, blank="")
    view = {"as": "megatron"} | ({"vocab": VOCAB} if configuration == "configs/" else {})
    assert f"has branch_gain=0.5, log_scale=true in its {configuration}," in ckptfs.mount(source, **view).log()
    ckptfs.refuses(source, "give ignore=branch_gain:log_scale", strict="on", **view)
    ckptfs.refuses(source, "give ignore=log_scale", strict="on", ignore="branch_gain", **view)
    ckptfs.mount(source, strict="on", ignore="branch_gain:log_scale", **view)


CHANGE_THE_OUTPUT = {
    "args": {
        "attn_logit_softcapping": 30.0,
        "activation_func_tanh_clamp_scale": 7.0,
        "activation_func_clamp_value": 7.0,
        "glu_linear_offset": 1.0,
        "rotary_interleaved": True,
        "rotary_seq_len_interpolation_factor": 2,
        "softmax_type": "off-by-one",
        "qk_l2_norm": True,
        "use_mup": True,
        "use_grouped_gemm_for_dense_mlp": True,
    },
    "params.json": {
        "embedding_scale_factor": 12.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.2,
        "logits_scaling": 8.0,
        "no_rope_layer_interval": 4,
        "final_logit_softcapping": 30.0,
        "partial_rotary_factor": 0.5,
        "rms_norm_add_unit_offset": True,
        "use_ffn_norm": False,
        "act_fn": "gelu",
    },
    "configs/": {"sliding_window_width": 4, "gpt_j_tied": True, "use_mup": True, "openai_gelu": True},
}


@pytest.mark.parametrize("configuration", CHANGE_THE_OUTPUT)
def test_every_forbidden_value_is_named_at_once(ckptfs, source_with, configuration):
    settings = CHANGE_THE_OUTPUT[configuration]
    message = ckptfs.refuses(source_with(configuration, **settings), **AS_HF)
    assert set(re.search("give ignore=(.*)", message)[1].split(":")) == set(settings)


@pytest.mark.parametrize(("configuration", "setting"), [("params.json", "n_layers"), ("configs/", "num-layers")])
def test_another_number_of_layers_than_the_tensors_have_is_a_doubt(ckptfs, source_with, configuration, setting):
    source = source_with(configuration, **{setting: 1})
    view = AS_HF | ({"vocab": VOCAB} if configuration == "configs/" else {})
    ckptfs.refuses(source, "assumes num_layers=", "another number of layers", strict="on", **view)


def test_a_norm_of_a_fork_is_a_doubt(ckptfs, source_with):
    ckptfs.refuses(source_with("configs/", norm="dyt"), "assumes norm_kind=layer", vocab=VOCAB, strict="on", **AS_HF)


def test_executorch_does_not_scale_the_rotation_of_halves(ckptfs, source_with):
    scaled = {"use_scaled_rope": True, "rope_scale_factor": 32}
    assert opened(ckptfs.mount(source_with("params.json", **scaled), **AS_HF)).config.rope_parameters["factor"] == 32
    ckptfs.refuses(source_with("params.json", use_hf_rope=True, **scaled), "rotary_stretch", **AS_HF)


def test_a_setting_at_its_neutral_value_passes(ckptfs, source_with):
    neutral = {"embedding_scale_factor": 1.0, "logits_scaling": None, "attention_kwargs": {}, "act_fn": "silu"}
    ckptfs.mount(source_with("params.json", **neutral), strict="on", **AS_HF)


def test_a_function_in_args_must_be_the_activation(ckptfs, tmp_path):
    folder = ckptfs.export(saved(tiny("gpt2"), tmp_path), **{"as": "megatron"})
    (shard,) = folder.rglob("*.pt")
    state = load(shard)
    state["args"].activation_func = torch.nn.functional.gelu
    torch.save(state, shard)
    ckptfs.export(folder, strict="on", **AS_HF)
    state["args"].activation_func = torch.nn.functional.relu
    torch.save(state, shard)
    ckptfs.refuses(folder, "activation_func", **AS_HF)


def test_ignore_lifts_a_refusal_and_is_itself_checked(ckptfs, source_with):
    source = source_with("args", softmax_scale=8**-0.5)
    ckptfs.refuses(source, "softmax_scale=0.353553", **AS_HF)
    ckptfs.mount(source, ignore="softmax_scale", strict="on", **AS_HF)
    ckptfs.refuses(source, "ignore=sotfmax is not applied", ignore="softmax_scale:sotfmax", strict="on", **AS_HF)
    ckptfs.refuses(source, "ignore= is not applied", ignore="softmax_scale", strict="on", mp=2)


def test_unmapped_in_a_rules_file_decides_alone(ckptfs, source_with, tmp_path):
    rules = tmp_path / "rules.json"
    unmapped = {"softmax_scale": False, "elsewhere": False, "branch_gain": "key('args.branch_gain') > 1"}
    rules.write_text(json.dumps({"convert": {"unmapped": unmapped}}))
    ckptfs.mount(source_with("args", softmax_scale=0.5, branch_gain=1), rules=rules, strict="on", **AS_HF)
    ckptfs.refuses(source_with("args", branch_gain=2), "cannot convert its branch_gain", rules=rules, **AS_HF)


def test_a_rules_file_extends_the_lists(ckptfs, source_with, tmp_path):
    rules = tmp_path / "rules.json"
    settings = [{"in": "args", "only": {"branch_gain": 1}, "harmless": "cluster_* team"}]
    rules.write_text(json.dumps({"convert": {"settings": settings}}))
    ckptfs.mount(source_with("args", branch_gain=1.0, cluster_name="a", team="b"), rules=rules, strict="on", **AS_HF)
    ckptfs.refuses(source_with("args", branch_gain=2), "cannot convert its branch_gain=2", rules=rules, **AS_HF)
