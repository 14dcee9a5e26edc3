"""lora=merge, judged by PEFT."""

import json
import os
import random
import shutil

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file

from jobs import trainer_job
from support.finetune import build, loaded, logits, model_class, published, train
from support.mounts import contents, listing

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*did not match any targeted module")
MERGE = {"lora": "merge", "strict": "on"}
UNTIED = {"tie_word_embeddings": False, "attention_bias": True}


def adapt(folder, base, tokens=None, safe=True, loader=None, **settings):
    """Saves an adapter in which all that would train has moved, and returns its model."""
    model = (loader or model_class(base)).from_pretrained(base)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj"]} | settings))
    with torch.no_grad():
        for param in model.parameters():
            if param.requires_grad:
                param += 0.1 * torch.randn_like(param)
    model.save_pretrained(folder, safe_serialization=safe)
    return model.eval()


def assert_merges(view, base, model):
    """Within one rounding of merge_and_unload()."""
    assert not [name for name in listing(view) if "adapter_" in name]
    got = loaded(view, base).state_dict()
    for name, want in model.merge_and_unload().state_dict().items():
        rounding = max(torch.finfo(want.dtype).eps, 1e-6)
        torch.testing.assert_close(got[name], want, rtol=rounding, atol=rounding * want.abs().max().item() / 2)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A folder with a base and an adapter."""
    folder = tmp_path_factory.mktemp("plain")
    adapt(folder / "adapter", published(folder / "base", "qwen3"))
    return folder


@pytest.fixture
def adapter(plain, tmp_path):
    return shutil.copytree(plain / "adapter", tmp_path / "adapter")


SCALES = {
    "use_rslora": True,
    "target_modules": "all-linear",
    "rank_pattern": {"v_proj": 2, "layers.1.mlp.up_proj": 7, "proj": 9, r"^model\.layers\.[0]\.\w+?\.(?:k|o)_proj": 3},
    "alpha_pattern": {r"layers\.\d+\..*o_proj": 20, "gate_proj|down_proj": 0.5},
}
CASES = {
    "scales": ("qwen3", {}, SCALES),
    "biases": ("qwen3", UNTIED, {"bias": "all", "lora_bias": True, "safe": False}),
    "embedding": ("qwen3", UNTIED, {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head", "norm"]}),
    "dora": ("qwen3", UNTIED, {"target_modules": ["embed_tokens", "down_proj", "q_proj"], "use_dora": True}),
    "conv1d": ("gpt2", {"tie_word_embeddings": False}, {"target_modules": ["c_proj", "lm_head"]}),
    "conv1d-dora": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "other-names": ("llava", {}, {"target_modules": ["q_proj", "linear_1"]}),
    "encoder-decoder": ("t5", {}, {"target_modules": ["q", "wo"]}),
    "classifier": ("distilbert", {}, {"target_modules": ["q_lin", "word_embeddings"], "task_type": "SEQ_CLS"}),
}


@pytest.mark.parametrize(("kind", "sizes", "settings"), CASES.values(), ids=CASES)
def test_the_view_is_what_peft_merges(ckptfs, tmp_path, kind, sizes, settings):
    base = published(tmp_path / "base", kind, **sizes)
    model = adapt(tmp_path / "adapter", base, **settings)
    assert_merges(ckptfs.mount(tmp_path / "adapter", **MERGE), base, model)


TIED = {
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head"]},
    "copied-head": {"modules_to_save": ["lm_head"]},
    "copied-embedding": {"modules_to_save": ["embed_tokens"]},
    "kept-tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "copies-kept-tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "resized": {"tokens": 70},
    "resized-copies": {"tokens": 70, "modules_to_save": ["embed_tokens", "lm_head"]},
    "expression-kept-tied": {"target_modules": ".*embed_tokens", "ensure_weight_tying": True},
    "expression-not-kept-tied": {"target_modules": r"model\.embed_tokens", "ensure_weight_tying": True},
    "resized-embedding": {"tokens": 70, "target_modules": ["embed_tokens"]},
}


@pytest.mark.parametrize("settings", TIED.values(), ids=TIED)
def test_a_tied_base_gives_the_logits_of_the_model_that_was_trained(ckptfs, plain, tmp_path, settings):
    model = adapt(tmp_path / "adapter", plain / "base", **settings)
    got = loaded(ckptfs.mount(tmp_path / "adapter", **MERGE), plain / "base")
    torch.testing.assert_close(logits(got), logits(model))


def assert_same_logits(view, model):
    got, report = type(model.get_base_model()).from_pretrained(view, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(logits(got), logits(model))


def drop(path, word):
    save_file({name: t for name, t in load_file(path).items() if word not in name}, path, {"format": "pt"})


def small(folder, kind, **sizes):
    sizes |= {"vocab_size": 67, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes)).save_pretrained(
        folder
    )
    return folder


HEADS = {
    "tying-ignored": ("gpt2", {"target_modules": ["wte"], "ensure_weight_tying": True}),
    "tying-ignored-copy": (
        "gpt2",
        {"target_modules": ["c_attn"], "modules_to_save": ["wte"], "ensure_weight_tying": True},
    ),
    "tying-by-head": ("gpt2", {"target_modules": ["lm_head"], "ensure_weight_tying": True}),
    "resized-bias": ("phi", {"tokens": 70, "modules_to_save": ["embed_tokens", "lm_head"]}),
    "opt": ("opt", {"target_modules": ["embed_tokens"]}),
    "bloom": ("bloom", {"target_modules": ["word_embeddings"]}),
}


@pytest.mark.parametrize(("kind", "settings"), HEADS.values(), ids=HEADS)
def test_the_heads_of_other_models(ckptfs, tmp_path, kind, settings):
    model = adapt(tmp_path / "adapter", small(tmp_path / "base", kind), **settings)
    assert_same_logits(ckptfs.mount(tmp_path / "adapter", **MERGE), model)


@pytest.mark.parametrize("copies", [["embed_tokens"], ["embed_tokens", "lm_head"]])
def test_a_tie_that_only_the_language_model_states(ckptfs, tmp_path, copies):
    base = published(tmp_path / "base", "llava")
    text = json.loads((base / "config.json").read_text())["text_config"]
    edit(base / "config.json", tie_word_embeddings=False, text_config=text | {"tie_word_embeddings": True})
    drop(base / "model.safetensors", "lm_head")
    model = adapt(tmp_path / "adapter", base, modules_to_save=copies)
    assert_same_logits(ckptfs.mount(tmp_path / "adapter", **MERGE), model)


@pytest.mark.parametrize("task", ["CAUSAL_LM", None])
def test_a_base_that_names_a_class_without_a_head(ckptfs, tmp_path, task):
    base = published(tmp_path / "base", "gpt2")
    edit(base / "config.json", architectures=["GPT2Model"])
    model = adapt(
        tmp_path / "adapter", base, loader=transformers.GPT2LMHeadModel, target_modules=["wte"], task_type=task
    )
    assert_same_logits(ckptfs.mount(tmp_path / "adapter", **MERGE), model)


def test_a_tied_embedding_of_an_unknown_name_is_refused(ckptfs, tmp_path):
    adapt(tmp_path / "adapter", small(tmp_path / "base", "ctrl", dff=8), target_modules=["w"])
    ckptfs.refuses(tmp_path / "adapter", "transformer.w.weight", "untie", **MERGE)


def test_an_encoder_and_decoder_share_their_embedding_whatever_the_config_says(ckptfs, tmp_path):
    base = published(tmp_path / "base", "t5")
    edit(base / "config.json", tie_word_embeddings=False)
    adapt(tmp_path / "adapter", base, target_modules=["q"], modules_to_save=["shared"])
    ckptfs.refuses(tmp_path / "adapter", "shared", "untie", **MERGE)


@pytest.mark.parametrize("module", ["lm_head", "input_layernorm"])
def test_a_copy_that_is_empty_or_missing_is_refused(ckptfs, plain, tmp_path, module):
    adapt(tmp_path / "adapter", plain / "base", modules_to_save=[module])
    path = tmp_path / "adapter/adapter_model.safetensors"
    save_file({name: torch.empty(0) if module in name else t for name, t in load_file(path).items()}, path)
    ckptfs.refuses(path.parent, module, "no values", **MERGE)
    drop(path, module)
    ckptfs.refuses(path.parent, module, "modules_to_save", **MERGE)


def test_frozen_tensors_come_from_the_file_beside_zeros(ckptfs, tmp_path, monkeypatch):
    base, checkpoint = published(tmp_path / "base", "qwen3", **UNTIED), tmp_path / "run/checkpoint-3"

    def resized():
        model = model_class(base).from_pretrained(base)
        model.resize_token_embeddings(70, mean_resizing=False)
        return model

    config = peft.LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["lm_head"])
    monkeypatch.setattr(trainer_job, "load_model", lambda _: peft.get_peft_model(resized(), config))
    train(trainer_job, 1, model=base, zero=2, save=tmp_path / "run")
    model = peft.PeftModel.from_pretrained(resized(), checkpoint).eval()
    for source in checkpoint, checkpoint / "global_step3":
        assert_same_logits(ckptfs.mount(source, **MERGE), model)


def test_what_trainer_leaves_under_fsdp(ckptfs, adapter):
    tensors = load_file(adapter / "adapter_model.safetensors")
    torch.save(tensors, adapter / "pytorch_model_fsdp.bin")
    assert "pytorch_model_fsdp.bin" not in listing(ckptfs.mount(adapter, **MERGE))
    sharded = adapter.parent / "checkpoint-3/pytorch_model_fsdp_0"
    dcp.save({"model": tensors}, checkpoint_id=sharded, no_dist=True)
    ckptfs.refuses(sharded.parent, "adapter_config.json", "LoraConfig", **MERGE)


@pytest.mark.parametrize("use_dora", [False, True])
def test_wide_layers_read_the_same_in_any_order(ckptfs, tmp_path, use_dora):
    base = tmp_path / "base"
    model = build("gpt2", n_embd=72, n_inner=4999, n_layer=1, tie_word_embeddings=False, vocab_size=9001)
    model.bfloat16().save_pretrained(base, max_shard_size="1MB")
    model = adapt(tmp_path / "adapter", base, r=33, target_modules=["c_fc", "c_proj", "lm_head"], use_dora=use_dora)
    whole = ckptfs.export(tmp_path / "adapter", **MERGE)
    assert_merges(whole, base, model)

    want = (whole / "model.safetensors").read_bytes()
    choose = random.Random(0).randrange
    with (ckptfs.mount(tmp_path / "adapter", cache="off", **MERGE) / "model.safetensors").open("rb") as file:
        for _ in range(60):
            offset, size = choose(len(want)), choose(1 << choose(19))
            assert os.pread(file.fileno(), size, offset) == want[offset : offset + size]


def test_a_base_without_the_prefix_of_its_class(ckptfs, tmp_path):
    base = published(tmp_path / "base", "gpt2")
    tensors = {name.removeprefix("transformer."): t for name, t in load_file(base / "model.safetensors").items()}
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    model = adapt(tmp_path / "adapter", base, target_modules=["c_proj", "wte"])
    torch.testing.assert_close(logits(loaded(ckptfs.mount(tmp_path / "adapter", **MERGE), base)), logits(model))


@pytest.mark.parametrize("stage", [2, 3])
def test_an_adapter_that_only_zero_files_hold(ckptfs, plain, tmp_path, stage):
    base, checkpoint = plain / "base", tmp_path / "run/checkpoint-3"
    settings = {"r": 4, "lora_alpha": 32, "target_modules": ["q_proj"], "modules_to_save": ["post_attention_layernorm"]}
    train(trainer_job, 2, model=base, zero=stage, lora=settings, save=tmp_path / "run")
    model = peft.PeftModel.from_pretrained(model_class(base).from_pretrained(base), checkpoint)
    shown = contents(ckptfs.mount(tmp_path / "run", **MERGE))["model.safetensors"]
    save_file({}, checkpoint / "adapter_model.safetensors")
    assert contents(ckptfs.mount(checkpoint, **MERGE))["model.safetensors"] == shown
    (checkpoint / "adapter_model.safetensors").unlink()
    mount = ckptfs.mount(checkpoint, **MERGE)
    assert_merges(mount, base, model)
    assert (mount / "model.safetensors").read_bytes() == shown


def test_the_base_comes_from_the_hubs_cache_at_the_adapters_revision(ckptfs, plain, adapter, tmp_path):
    repository = tmp_path / "home/hub/models--someone--tiny"
    shutil.copytree(plain / "base", repository / "snapshots/abc")
    (repository / "refs").mkdir()
    (repository / "refs/v1").write_text("abc")
    want = contents(ckptfs.mount(adapter, **MERGE))
    env = {"HF_HUB_CACHE": "", "HUGGINGFACE_HUB_CACHE": "", "HF_HOME": str(tmp_path / "home")}
    for revision in "v1", "abc":
        edit(adapter / "adapter_config.json", base_model_name_or_path="someone/tiny", revision=revision)
        assert contents(ckptfs.mount(adapter, env=env, **MERGE)) == want
    edit(adapter / "adapter_config.json", revision=None)
    ckptfs.refuses(adapter, "someone/tiny", "main", "base=PATH", env=env, **MERGE)


def test_the_tokenizer_is_the_adapters_if_it_has_one(ckptfs, plain, adapter, tmp_path):
    base = shutil.copytree(plain / "base", tmp_path / "base")
    for name in "vocab.json", "merges.txt", "chat_template.jinja":
        (base / name).write_text("base")
    (adapter / "chat_template.jinja").write_text("adapter")
    view = contents(ckptfs.mount(adapter, base=base, **MERGE))
    assert (view["vocab.json"], view["chat_template.jinja"]) == (b"base", b"adapter")

    (adapter / "tokenizer.json").write_text("adapter")
    view = contents(ckptfs.mount(adapter, base=base, **MERGE))
    assert view["tokenizer.json"] == b"adapter"
    assert "vocab.json" not in view
    assert "generation_config.json" in view


def test_the_view_is_as_closed_as_its_base(ckptfs, plain, adapter, tmp_path):
    base = shutil.copytree(plain / "base", tmp_path / "base")
    for file in *base.iterdir(), *adapter.iterdir():
        file.chmod(0o644)
    for folder in base, adapter:
        folder.chmod(0o755)
    assert (ckptfs.mount(adapter, base=base, **MERGE) / "model.safetensors").stat().st_mode & 0o044
    base.chmod(0o700)
    assert not (ckptfs.mount(adapter, base=base, **MERGE) / "model.safetensors").stat().st_mode & 0o077


def test_a_new_scale_is_not_served_from_the_cache(ckptfs, plain, adapter):
    with ckptfs.mount(adapter, **MERGE) as mount:
        contents(mount)
    edit(adapter / "adapter_config.json", lora_alpha=3)
    model = peft.PeftModel.from_pretrained(model_class(plain / "base").from_pretrained(plain / "base"), adapter)
    assert_merges(ckptfs.mount(adapter, **MERGE), plain / "base", model)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "changed the base"),
        ({"init_lora_weights": "unheard_of"}, "unheard_of"),
        ({"peft_type": "ADALORA"}, "ADALORA"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"target_parameters": ["gate_up_proj"]}, "experts"),
        ({"use_something_new": True}, "use_something_new"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"lora_bias": True}, "lora_B.bias"),
        ({"r": 8}, "rank 8"),
        ({"lora_alpha": None}, "lora_alpha"),
        ({"alpha_pattern": {"(?!k)._proj": 2}}, "regular expression"),
    ],
)
def test_a_setting_that_is_not_handled_is_named(ckptfs, adapter, changes, cause):
    edit(adapter / "adapter_config.json", **changes)
    ckptfs.refuses(adapter, "adapter_", cause, **MERGE)


def test_a_wrong_base_is_refused(ckptfs, adapter, tmp_path):
    shallow = published(tmp_path / "shallow", "qwen3", num_hidden_layers=1)
    ckptfs.refuses(adapter, "layers.1.self_attn.q_proj", "base=", base=shallow, **MERGE)
    ckptfs.refuses(adapter, "[32, 48]", base=published(tmp_path / "wide", "qwen3", hidden_size=48), **MERGE)
    edit(shallow / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    ckptfs.refuses(adapter, "quantization_config", base=shallow, **MERGE)
    ckptfs.refuses(adapter, "config.json", base=tmp_path / "nowhere", **MERGE)


def test_a_tie_that_cannot_be_undone_is_refused(ckptfs, tmp_path):
    adapt(tmp_path / "adapter", published(tmp_path / "base", "t5"), target_modules=["lm_head"])
    ckptfs.refuses(tmp_path / "adapter", "lm_head", "untie", **MERGE)


def test_the_option_and_an_adapter_go_together(ckptfs, plain, tmp_path):
    for options in {"as": "hf"}, {"dtype": "bf16"}, {"mp": 2}:
        ckptfs.refuses(plain / "adapter", "lora=merge", **options)
    views = ckptfs.mount(plain / "adapter")
    assert "lora=merge" in views.log()
    assert (views / "mp1-lora=merge/model.safetensors").exists()
    shutil.copytree(plain / "adapter", tmp_path / "run/checkpoint-1")
    ckptfs.refuses(tmp_path / "run", "checkpoint-1", "lora=merge", dtype="bf16")
    for command in "inspect", "verify":
        assert "give lora=merge" in ckptfs.run(command, tmp_path / "run", status=1).stderr
    assert "model.safetensors" in listing(ckptfs.mount(tmp_path / "run", **MERGE))
    assert "lora=merge" in ckptfs.run("inspect", plain / "adapter").stdout
    ckptfs.refuses(plain / "base", "adapter", "lora=merge", **MERGE)
