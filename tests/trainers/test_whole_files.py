"""Files of whole tensors, of models that no rules describe: one file of torch.save, and Hugging Face folders."""

import pytest
import pytorch_lightning as lightning
import torch
from safetensors.torch import load_file, save_file
from transformers import Qwen3ForSequenceClassification

from support.finetune import assert_holds, build, published
from support.models import Gpt
from support.mounts import contents
from support.trees import assert_same

AS_HF = {"as": "hf", "strict": "on"}


def prefixed(prefix, model):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model.state_dict(),
        lambda model: {"model": prefixed("module._orig_mod.", model), "step": 3},
        lambda model: {"model_state_dict": prefixed("module.module.", model), "ema": prefixed("", build("gpt2"))},
    ],
    ids=["bare", "compiled", "beside another"],
)
def test_one_file_opens(ckptfs, tmp_path, wrap):
    base, model = published(tmp_path / "base", "whisper"), build("whisper")
    torch.save(wrap(model), tmp_path / "last.pt")
    assert_holds(ckptfs.mount(tmp_path / "last.pt", config=base, **AS_HF), base, model.state_dict())
    ckptfs.refuses(tmp_path / "last.pt", "config=", **AS_HF)


def test_one_file_is_cast_under_its_own_name(ckptfs, tmp_path):
    torch.save({"model": {"weight": torch.full((2, 3), 0.1)}, "step": 3}, tmp_path / "last.pt")
    state = torch.load(ckptfs.mount(tmp_path / "last.pt", dtype="float16") / "last.pt")
    assert_same(state, {"model": {"weight": torch.full((2, 3), 0.1).half()}, "step": 3})


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("mp_rank_01_model_states.pt", {"module": {"a": torch.ones(1)}}, "one shard"),
        ("pytorch_model_00001-of-00002.bin", {"a": torch.ones(1)}, "one shard"),
        ("last.pt", {"model": {"a": torch.ones(1)}, "state_dict": {"a": torch.ones(1)}}, "both"),
        ("last.pt", {"net": {"a": torch.ones(1)}}, "no state dict"),
        ("last.pt", Gpt().state(1, 0), "not those of transformers"),
    ],
)
def test_a_file_that_is_no_such_model_is_refused(ckptfs, tmp_path, name, content, words):
    torch.save(content, tmp_path / name)
    ckptfs.refuses(tmp_path / name, words, config=published(tmp_path / "base", "gpt2"), **AS_HF)


def save_lightning(path, **attributes):
    module = lightning.LightningModule()
    for name, attribute in attributes.items():
        module.add_module(name, attribute)
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.strategy.connect(module)
    trainer.save_checkpoint(path)
    return path


def test_lightning_loses_the_name_of_its_attribute(ckptfs, tmp_path):
    base, model = published(tmp_path / "base", "t5"), build("t5")
    source = save_lightning(tmp_path / "one.ckpt", loss=torch.nn.NLLLoss(torch.ones(3)), net=model)
    mount = ckptfs.mount(source, config=base, **AS_HF)
    assert_holds(mount, base, model.state_dict())
    assert "loss.weight is no part of the model" in mount.log()
    two = save_lightning(tmp_path / "two.ckpt", student=model, teacher=build("t5"))
    ckptfs.refuses(two, "student", "teacher", config=base, **AS_HF)


@pytest.mark.parametrize("kind", ["t5", "whisper", "distilbert", "qwen3_moe", "llava"])
def test_any_folder_is_cast(ckptfs, tmp_path, kind):
    model = build(kind)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    stored = {name: tensor for path in tmp_path.glob("*.safetensors") for name, tensor in load_file(path).items()}
    mount = ckptfs.mount(tmp_path, dtype="bfloat16", strict="on")
    assert_same(
        dict(sorted(load_file(mount / "model.safetensors").items())),
        {name: stored[name].bfloat16() for name in sorted(stored)},
    )
    assert_holds(mount, tmp_path, model.state_dict(), torch.bfloat16)
    ckptfs.refuses(tmp_path, "valid sizes: 1" if kind == "qwen3_moe" else "rules=FILE", mp=2)


def test_an_unknown_model_beside_a_checkpoint_changes_only_under_a_cast(ckptfs, tmp_path):
    Gpt().save_tag(tmp_path, 2, "step1", "latest")
    reward = published(tmp_path / "reward", "distilbert")
    assert contents(ckptfs.mount(tmp_path, mp=1) / "reward") == contents(reward)
    cast = load_file(ckptfs.mount(tmp_path, dtype="fp16", strict="on") / "reward/model.safetensors")
    assert {tensor.dtype for tensor in cast.values()} == {torch.float16}


@pytest.mark.parametrize(
    ("edit", "changes", "words"),
    [
        (lambda state: {name: t for name, t in state.items() if "layers.1.mlp.up" not in name}, {}, "layers.1.up"),
        (lambda state: {f"model.{name}": t for name, t in state.items()}, {}, "random values"),
        (dict, {"num_hidden_layers": 1}, "does not call for"),
        (lambda state: {}, {}, "no weights"),
    ],
    ids=["a tensor is missing", "a wrapper of the user's", "too few layers", "empty"],
)
def test_a_model_of_a_known_type_must_fit_its_config(ckptfs, tmp_path, edit, changes, words):
    torch.save({"model": edit(build("qwen3").state_dict())}, tmp_path / "last.pt")
    ckptfs.refuses(tmp_path / "last.pt", words, config=published(tmp_path / "base", "qwen3", **changes), **AS_HF)


def test_a_classifier_of_a_known_type_opens(ckptfs, tmp_path):
    model = Qwen3ForSequenceClassification(build("qwen3", tie_word_embeddings=False).config)
    model.save_pretrained(tmp_path)
    assert_holds(ckptfs.mount(tmp_path, **AS_HF), tmp_path, model.state_dict())


def test_a_run_of_whole_checkpoints_shows_its_newest(ckptfs, tmp_path):
    published(tmp_path / "checkpoint-500", "gemma3", intermediate_size=8)
    newest = published(tmp_path / "checkpoint-1000", "gemma3")
    assert_holds(ckptfs.mount(tmp_path, **AS_HF), newest, build("gemma3").state_dict())
    ckptfs.run("verify", tmp_path)


def test_verify_takes_no_equal_matrix_for_a_tied_one(ckptfs, tmp_path):
    weights = load_file(published(tmp_path / "a", "gemma3") / "model.safetensors")
    first, second = (f"model.layers.{layer}.mlp.up_proj.weight" for layer in range(2))
    save_file(weights | {second: weights[first].clone()}, tmp_path / "a/model.safetensors")
    del weights[second]
    save_file(weights, published(tmp_path / "b", "gemma3") / "model.safetensors")
    assert f"{second} is only in A" in ckptfs.run("verify", tmp_path / "a", tmp_path / "b", status=1).stdout


def test_the_target_chooses_the_writer_whatever_layout_the_rules_name(ckptfs, tmp_path):
    base = published(tmp_path / "base", "whisper")
    (tmp_path / "rules.json").write_text('{"layout": "ranks"}')
    view = ckptfs.mount(base, rules=tmp_path / "rules.json", **{"as": "hf"})
    assert_same(load_file(view / "model.safetensors"), load_file(base / "model.safetensors"), ordered=False)


def test_inspect_suggests_views_of_one_file(ckptfs, tmp_path):
    base = published(tmp_path / "base", "whisper")
    torch.save(build("whisper").state_dict(), tmp_path / "last.pt")
    shown = ckptfs.run("inspect", tmp_path / "last.pt", "-o", f"config={base}").stdout
    assert f"last.pt mnt -o as=hf,config={base} " in shown.split("\nviews\n")[1]
    torch.save([1, 2], tmp_path / "list.pt")
    assert "views" not in ckptfs.run("inspect", tmp_path / "list.pt").stdout
