"""No value is made up in silence, and config= supplies those that a source does not record."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

from convert.test_llama import meta_logits, save_meta
from convert.test_pipelines import assert_is, save_neox
from convert.test_sources import edit_json
from convert.tiny import LLAMA_3_1, VOCAB, assert_logits, logits, opened, saved, tiny
from support.mounts import contents, listing
from support.trees import load

AS_HF = {"as": "hf"}
STRICT = {"strict": "on"} | AS_HF


@pytest.fixture(scope="module")
def llama():
    return tiny("llama", vocab_size=102, max_position_embeddings=2**17, rope_scaling=LLAMA_3_1 | {"rope_theta": 5e5})


@pytest.fixture
def original(llama, tmp_path):
    return saved(llama, tmp_path / "original")


def distributed(folder, weights):
    dcp.save(weights, checkpoint_id=folder, no_dist=True)
    return folder


def with_facts(folder, **facts):
    (folder / "rules.json").write_text(json.dumps({"facts": facts}))
    return folder / "rules.json"


def without_args(folder):
    for shard in folder.rglob("*.pt"):
        torch.save({key: value for key, value in load(shard).items() if key != "args"}, shard)
    return folder


@pytest.fixture
def unrecorded(ckptfs, llama, original, tmp_path):
    """The model, as a source of this kind that has no configuration."""

    def make(kind):
        if kind == "distributed":
            return distributed(tmp_path / kind, {"model": llama.state_dict()})
        if kind == "safetensors":
            return shutil.copytree(original, tmp_path / kind, ignore=shutil.ignore_patterns("*.json"))
        if kind == "megatron":
            return without_args(ckptfs.export(original, mp=2, **{"as": "megatron"}))
        meta = ckptfs.export(original, mp=2 if kind == "meta" else 1, **{"as": "llama"})
        (meta / "params.json").unlink()
        return meta if kind == "meta" else distributed(tmp_path / kind, load(meta / "consolidated.00.pth"))

    return make


# ---- config= ----


@pytest.mark.parametrize("kind", ["distributed", "safetensors", "megatron", "meta", "torchtitan"])
def test_config_supplies_what_a_source_does_not_record(ckptfs, llama, original, unrecorded, kind):
    source = unrecorded(kind)
    ckptfs.refuses(source, "config.json" if kind == "safetensors" else "config=", **AS_HF)
    mount = ckptfs.mount(source, config=original / "config.json", **STRICT)
    assert_is(mount, llama)
    assert opened(mount).config.rope_parameters == llama.config.rope_parameters


def test_config_says_whether_gpt_neox_sums_its_biases(ckptfs, tmp_path):
    model = tiny("gpt_neox")
    shutil.rmtree(save_neox(tmp_path, model, **{"gpt-j-residual": True}) / "global_step7/configs")
    model.config.save_pretrained(tmp_path / "hf")
    assert_is(ckptfs.mount(tmp_path, config=tmp_path / "hf", **STRICT), model)


def test_config_gives_the_heads_to_a_view_that_only_cuts(ckptfs, original, unrecorded):
    ckptfs.refuses(unrecorded("meta"), "valid sizes: 1 2", config=original, mp=3)
    ckptfs.mount(unrecorded("meta"), config=original, mp=1, strict="on")
    recorded = ckptfs.export(original, **{"as": "megatron"})
    ckptfs.refuses(recorded, "config= is not applied", config=original, mp=2, strict="on")


def test_config_stands_in_for_that_of_a_hugging_face_folder(ckptfs, llama, original, unrecorded):
    source = unrecorded("safetensors")
    (source / "config.json").write_text('{"model_type": "renamed"}')
    assert_is(ckptfs.mount(source, config=original, dtype="fp32", strict="on"), llama)


def test_the_tokenizer_comes_from_the_folder_of_config(ckptfs, original, unrecorded):
    source = unrecorded("meta")
    tokenizer = {"tokenizer.model": bytes(range(256)), "tokenizer_config.json": b"{ }"}
    for name, content in tokenizer.items():
        (original / name).write_bytes(content)
    (original / "tokenizer.model").chmod(0o600)
    (source / "added_tokens.json").write_text('{"of another tokenizer": 7}')

    mount = ckptfs.mount(source, config=original, **STRICT)
    assert listing(mount) == ["config.json", "generation_config.json", "model.safetensors", *tokenizer]
    assert tokenizer.items() <= contents(mount).items()
    assert (mount / "tokenizer.model").stat().st_mode & 0o077 == 0
    assert "tokenizer.model" not in listing(ckptfs.mount(source, config=original / "config.json", **STRICT))
    assert "tokenizer.model" not in listing(ckptfs.mount(source, config=original, **{"as": "megatron"}))


def test_a_live_mount_follows_config(ckptfs, original, unrecorded):
    mount = ckptfs.mount(unrecorded("meta"), config=original, **AS_HF)
    for epsilon in 0.5, 0.125:
        edit_json(original / "config.json", rms_norm_eps=epsilon)
        assert json.loads((mount / "config.json").read_text())["rms_norm_eps"] == epsilon


def test_config_overrides_the_source_with_a_doubt(ckptfs, original, tmp_path):
    source = ckptfs.export(original, **{"as": "megatron"})
    edit_json(original / "config.json", rms_norm_eps=0.5)
    assert opened(ckptfs.mount(source, config=original, **AS_HF)).config.rms_norm_eps == 0.5
    ckptfs.refuses(source, "has norm_eps=0.001, but config=", "has 0.5", config=original, **STRICT)
    mount = ckptfs.mount(source, config=original, rules=with_facts(tmp_path, norm_eps=0.25), **STRICT)
    assert opened(mount).config.rms_norm_eps == 0.25


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, "yarn"),
        ({"is_causal": False}, "is_causal=false"),
        ({"branch_gain": 2}, "ignore=branch_gain"),
        ({"model_type": "granite"}, "granite"),
        ({"intermediate_size": 80}, "the model's sizes call for"),
    ],
)
def test_config_is_checked_too(ckptfs, original, unrecorded, changes, word):
    source = unrecorded("meta")
    edit_json(original / "config.json", **changes)
    ckptfs.refuses(source, word, config=original, **STRICT)


def test_config_does_not_vouch_for_settings_that_are_not_read(ckptfs, original, unrecorded):
    source = unrecorded("megatron")
    (source / "release/run_config.yaml").write_text("model: {attn_logit_softcapping: 30.0}")
    ckptfs.refuses(source, "ignore=run_config.yaml", config=original, **STRICT)
    ckptfs.mount(source, config=original, ignore="run_config.yaml", **STRICT)


def test_a_config_that_cannot_be_read_is_named(ckptfs, original, unrecorded, tmp_path):
    source = unrecorded("meta")
    ckptfs.refuses(source, "config=", "No such file", config=tmp_path / "missing", **AS_HF)
    ckptfs.refuses(source, "nor a folder that holds one", config=source, **AS_HF)
    (original / "config.json").write_text('{"model_type": "llama",')
    ckptfs.refuses(source, "config=", "original/config.json", config=original, **AS_HF)


# ---- Values that are assumed ----

SIZES = {"heads": 6, "kv_heads": 2, "vocab": 102}


@pytest.mark.parametrize(
    ("kind", "facts", "assumed"),
    [
        (
            "distributed",
            {"num_layers": 4, "hidden_size": 48, "mlp_size": 72, "is_own_type": True},
            {"rotary_base": 10000, "rotary_stretch": 1, "window": 0, "norm_eps": 1e-6, "activation": "'silu'"},
        ),
        ("torchtitan", {"rotary_base": 5e5, "norm_eps": 1e-3}, {"rotary_stretch": 1}),
        ("meta", {"rotary_base": 5e5, "norm_eps": 1e-3}, {"rotary_stretch": 1, "window": 0}),
        (
            "megatron",
            {
                "position_kind": "'rotary'",
                "rotary_base": 5e5,
                "norm_kind": "'rms'",
                "norm_eps": 1,
                "activation": "'silu'",
            },
            {"rotary_fraction": 1, "rotary_stretch": 1, "window": 0},
        ),
    ],
)
def test_a_default_without_a_configuration_is_a_doubt(ckptfs, unrecorded, tmp_path, kind, facts, assumed):
    source, given = unrecorded(kind), SIZES | {"family": "hf-llama" if kind == "distributed" else None}
    values = ", ".join(f"{name}={value}".replace("'", "") for name, value in assumed.items())
    doubted = ckptfs.mount(source, rules=with_facts(tmp_path, **facts), **given, **AS_HF)
    assert f"assumes {values}, but it has no configuration that says so; give config=" in doubted.log()
    ckptfs.refuses(source, f"assumes {values}", rules=tmp_path / "rules.json", **given, **STRICT)
    settled = ckptfs.mount(source, rules=with_facts(tmp_path, **facts, **assumed), **given, **STRICT)
    assert contents(settled) == contents(doubted)


def test_a_default_for_a_key_that_a_configuration_leaves_out_is_none(ckptfs, original):
    config = json.loads((original / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in ("rope_parameters", "rms_norm_eps", "hidden_act")}
    (original / "config.json").write_text(json.dumps(kept))
    assert torch.equal(logits(opened(ckptfs.mount(original, **STRICT))), logits(opened(original)))


def test_the_params_of_mistral_have_another_default_theta(ckptfs, tmp_path):
    edit_json(save_meta(tmp_path, 0, vocab_size=102) / "params.json", multiple_of=None, hidden_dim=144)
    ckptfs.refuses(tmp_path, "assumes rotary_base=10000", "1000000", **STRICT)


def test_the_rotation_of_executorch_is_carried_over(ckptfs, llama, original):
    source = ckptfs.export(original, **{"as": "llama"})
    state = load(source / "consolidated.00.pth")
    for number, layer in enumerate(llama.model.layers):
        state[f"layers.{number}.attention.wq.weight"] = layer.self_attn.q_proj.weight.data
        state[f"layers.{number}.attention.wk.weight"] = layer.self_attn.k_proj.weight.data
    torch.save(state, source / "consolidated.00.pth")
    edit_json(source / "params.json", use_hf_rope=True, rope_theta=None, rope_freq_base=70.0, use_scaled_rope=False)
    edit_json(original / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 70.0})
    assert_is(ckptfs.mount(source, **STRICT), opened(original))


def test_params_of_llama_2_raise_no_doubt(ckptfs, tmp_path):
    mount = ckptfs.mount(save_meta(tmp_path, 1, vocab_size=-1), **STRICT)
    assert_logits(logits(opened(mount)), meta_logits(tmp_path, 1))


@pytest.mark.parametrize(
    ("config", "is_doubt"),
    [({"rms_norm_epsilon": 1e-8}, False), ({"rmsnorm_fusion": True}, False), ({}, True)],
)
def test_gpt_neox_may_have_added_epsilon_after_the_root(ckptfs, tmp_path, config, is_doubt):
    save_neox(tmp_path, tiny("gpt_neox"), **{"norm": "rmsnorm", "rms_norm_epsilon": 1e-5} | config)
    for path in tmp_path.rglob("layer_*"):
        kept = {name: tensor for name, tensor in load(path).items() if not name.endswith("norm.bias")}
        torch.save({name.replace("norm.weight", "norm.scale"): tensor for name, tensor in kept.items()}, path)
    log = ckptfs.mount(tmp_path, vocab=VOCAB, **{"as": "deepspeed"}).log()
    assert ("assumes norm_eps=1e-05, but until May 2025" in log) == is_doubt
