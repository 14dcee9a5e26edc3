"""Between Hugging Face and the names of early Megatron, in DeepSpeed's files."""

import json
from argparse import Namespace

import pytest
import torch

from convert.tiny import VOCAB, assert_logits, logits, opened, saved, tiny
from support.judges import deepspeed_load
from support.models import GPT2_TO_MEGATRON, Gpt, save_files, shard_name
from support.mounts import listing
from support.trees import assert_same, load

AS_HF = {"as": "hf"}
HEADS = 6
ARGS = {"num_attention_heads": HEADS, "layernorm_epsilon": 1e-3, "openai_gelu": True}
QKV_ORDERS = {0: (0, 1, 2), 1.0: (1, 2, 0), 2.0: (1, 0, 2)}  # of [3][head][element]


def megatron_weights(model, version, rows):
    """GPT-2 as one rank of early Megatron holds it."""
    weights = {}
    for name, tensor in model.transformer.state_dict().items():
        tensor = tensor.t() if ".c_" in name else tensor
        if "c_attn" in name:
            tensor = tensor.unflatten(0, (3, HEADS, -1)).movedim(QKV_ORDERS[version], (0, 1, 2)).flatten(0, 2)
        if "wte" in name:
            tensor = torch.cat([tensor, torch.zeros(rows - VOCAB, 48)])
        for old, new in GPT2_TO_MEGATRON.items():
            name = name.replace(old, new)
        weights[name] = tensor.contiguous()
    return weights


def save_run(root, model, tag, version=2.0, **extra):
    """DeepSpeed's own loader does the cutting in two."""
    whole = root.parent / f"whole-{tag}"
    whole.mkdir()
    state = {"module": megatron_weights(model, version, 112), "checkpoint_version": version, **extra}
    torch.save(state, whole / shard_name(0))
    (root / tag).mkdir(parents=True)
    for rank in range(2):
        torch.save(deepspeed_load(whole, 2, rank)[0], root / tag / shard_name(rank))
    (root / "latest").write_text(tag)
    return root


@pytest.mark.parametrize("version", QKV_ORDERS)
def test_every_qkv_layout_as_hf(ckptfs, tmp_path, version):
    model = tiny("gpt2")
    root = save_run(tmp_path / "run", model, "step1", version, args=Namespace(**ARGS))
    again = opened(ckptfs.mount(root, vocab=VOCAB, **AS_HF))
    assert_same(again.state_dict(), model.state_dict())
    assert_logits(logits(again), logits(model))
    assert again.config.eos_token_id is None


def test_the_root_shows_the_newest_tag(ckptfs, tmp_path):
    old, new = tiny("gpt2"), tiny("gpt2", n_layer=2)
    root = save_run(tmp_path / "run", old, "step1", args=Namespace(**ARGS))
    for name in ("tokenizer.json", "config.json", "model.safetensors.index.json"):
        (root / name).write_text("{}")
    views = ckptfs.mount(root, vocab=VOCAB)
    assert_logits(logits(opened(views / "mp1-as=hf")), logits(old))

    save_run(root, new, "step2", args=Namespace(**ARGS))
    mount = ckptfs.mount(root, vocab=VOCAB, **AS_HF)
    converted = [f"{tag}{name}" for tag in ("", "step1/", "step2/") for name in ("config.json", "model.safetensors")]
    assert listing(mount) == [*converted, "tokenizer.json"]
    assert_logits(logits(opened(mount)), logits(new))
    assert_logits(logits(opened(mount / "step1")), logits(old))

    assert sorted(path.name for path in (views / "mp1-as=megatron").iterdir()) == [
        "latest_checkpointed_iteration.txt",
        "release",
        "step1",
        "step2",
        "tokenizer.json",
    ]


def test_settings_that_the_files_lack_are_asked_for(ckptfs, tmp_path):
    model = tiny("gpt2")
    root = save_run(tmp_path / "run", model, "step1", version=0)
    ckptfs.refuses(
        root, "does not record heads, vocab, norm_eps, activation, residual_after_norm", "rules=FILE", **AS_HF
    )

    rules = tmp_path / "rules.json"
    rules.write_text(
        json.dumps({"facts": {"norm_eps": 1e-3, "activation": "'gelu_new'", "residual_after_norm": False}})
    )
    given = {"rules": rules, "heads": HEADS, "vocab": VOCAB, "qkv": "blocks"}
    assert_logits(logits(opened(ckptfs.mount(root, **given, **AS_HF))), logits(model))

    # What the user says of the source is not taken to hold for the target.
    view = ckptfs.mount(root, mp=1, **given, **{"as": "deepspeed"})
    expected = megatron_weights(model, 2.0, VOCAB)
    assert_same(load(view / "release" / shard_name(0))["module"], expected, ordered=False)
    rules.write_text(json.dumps({"facts": {"norm_eps": 1e-3, "activation": "'relu'", "residual_after_norm": False}}))
    ckptfs.refuses(root, "activation=relu", **given, **{"as": "megatron"})


def test_a_setting_that_no_map_knows_is_refused(ckptfs, tmp_path):
    root = save_run(tmp_path / "run", tiny("gpt2"), "step1", args=Namespace(**ARGS, apply_layernorm_1p=True))
    ckptfs.refuses(root, "apply_layernorm_1p", vocab=VOCAB, **AS_HF)


@pytest.mark.parametrize(
    ("settings", "strict", "words"),
    [
        ({"num_layers": 8, "num_unique_layers": 4}, "off", "cannot convert its num_unique_layers"),
        ({"num_layers": 8}, "on", "another number of layers"),
        ({"normalization": "layernorm1p"}, "on", "assumes norm_kind=layer"),
    ],
)
def test_arguments_that_describe_another_model_than_the_tensors(ckptfs, tmp_path, settings, strict, words):
    root = save_run(tmp_path / "run", tiny("gpt2"), "step1", args=Namespace(**ARGS, **settings))
    ckptfs.refuses(root, words, vocab=VOCAB, strict=strict, **AS_HF)


def test_sat_is_gpt2_unless_its_norms_come_after(ckptfs, tmp_path):
    model = tiny("gpt2")
    weights = megatron_weights(model, 0, VOCAB)
    module = {"transformer." + name.removeprefix("transformer."): tensor for name, tensor in weights.items()}
    save_files(tmp_path / "1", [{"module": module}])
    ckptfs.refuses(tmp_path, "does not record", "residual_after_norm", qkv="blocks", **AS_HF)
    (tmp_path / "model_config.json").write_text(json.dumps({"layernorm_order": "post"}))
    ckptfs.refuses(tmp_path, "layernorm_order is post", **AS_HF)
    (tmp_path / "model_config.json").write_text(json.dumps({"model_class": "GPTNeoModel"}))
    ckptfs.refuses(tmp_path, "does not scale its attention", **AS_HF)

    (tmp_path / "model_config.json").write_text(json.dumps({"num_attention_heads": HEADS}))
    rules = tmp_path / "rules.json"
    rules.write_text(
        json.dumps({"facts": {"norm_eps": 1e-3, "activation": "'gelu_new'", "residual_after_norm": False}})
    )
    assert_logits(logits(opened(ckptfs.mount(tmp_path, rules=rules, vocab=VOCAB, **AS_HF))), logits(model))


def test_modelscopes_residual_is_read_from_its_configuration(ckptfs, tmp_path):
    root = save_run(tmp_path / "run", tiny("gpt2"), "model", args=Namespace(**ARGS))
    (root / "configuration.json").write_text(json.dumps({"model": {"type": "novel"}}))
    (root / "config.json").write_text(json.dumps({"apply_residual_connection_post_layernorm": True}))
    ckptfs.refuses(root, "residual_after_norm=true", vocab=VOCAB, **AS_HF)


def test_a_flat_folder_of_quantized_rows_as_hf(ckptfs, tmp_path):
    model = tiny("gpt2").half()
    root = save_run(tmp_path / "run", model, "step1", args=Namespace(**ARGS))
    flat = ckptfs.export(root / "step1", quant="row8")
    again = opened(ckptfs.mount(flat, vocab=VOCAB, **AS_HF), dtype=torch.float16)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0.01)


def test_a_tensor_that_no_map_knows_is_refused(ckptfs, tmp_path):
    model = Gpt(version=2)
    model.weights["transformer.block_position_embeddings.weight"] = torch.ones(4, 48)
    rules = tmp_path / "rules.json"
    rules.write_text(json.dumps({"facts": {"norm_eps": 1e-5, "activation": "'gelu'", "residual_after_norm": False}}))
    source = model.save(tmp_path / "glm", mp=1)
    ckptfs.refuses(source, "block_position_embeddings", "no counterpart", rules=rules, heads=12, vocab=50, **AS_HF)


def test_deepspeeds_loader_merges_the_view(ckptfs, tmp_path):
    model = tiny("gpt2")
    mount = ckptfs.mount(saved(model, tmp_path), mp=3, **{"as": "deepspeed"})
    merged, _ = deepspeed_load(mount / (mount / "latest").read_text(), 1, 0)
    assert_same(merged["module"], megatron_weights(model, 2.0, 102), ordered=False)


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "qwen2"])
def test_there_and_back(ckptfs, tmp_path, model_type):
    model = tiny(model_type)
    there = ckptfs.mount(saved(model, tmp_path), mp=2, **{"as": "deepspeed"})
    assert torch.equal(logits(opened(ckptfs.mount(there, vocab=VOCAB, **AS_HF))), logits(model))


def test_transposing_joined_pieces(ckptfs, tmp_path):
    """Wide enough for a read to take a strip of each matrix, across the pieces of three ranks."""
    model = tiny("gpt2", n_embd=384, n_layer=1)
    there = ckptfs.export(saved(model, tmp_path), mp=3, **{"as": "deepspeed"})
    assert_same(opened(ckptfs.mount(there, vocab=VOCAB, **AS_HF)).state_dict(), model.state_dict())
