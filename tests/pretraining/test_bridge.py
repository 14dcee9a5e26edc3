"""Megatron-Bridge needs a GPU, so its folders are made of Megatron-LM's, which writes the same run_config.yaml."""

import io
import pickle
import shutil
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
import yaml

from convert.tiny import opened
from pretraining.models import FLAGS, PP2, TP2, VOCAB, assert_logits, hf_logits, save
from support.megatron_lm import printed_flags

AS_HF = {"as": "hf", "strict": "on"}
PROVIDER = "megatron.bridge.models.gpt_provider"


def flat(model):
    outer = {key: value for key, value in model.items() if key not in ("transformer", "_builder_")}
    spec = {"_call_": False, "_target_": f"{PROVIDER}.default_layer_spec"}
    return outer | model["transformer"] | {"_target_": f"{PROVIDER}.GPTModelProvider", "transformer_layer_spec": spec}


def nested(model):
    inner = {"_target_": "megatron.bridge.models.transformer_config.TransformerConfig", "activation_func": "silu"}
    return model | {
        "_target_": "megatron.bridge.models.gpt.model_config.BridgeGPTModelConfig",
        "_builder_": "megatron.bridge.models.gpt.gpt_builder.GPTModelBuilder",
        "transformer": model["transformer"] | inner,
    }


def edit_model(tag, change):
    config = yaml.safe_load((tag / "run_config.yaml").read_text())
    (tag / "run_config.yaml").write_text(yaml.safe_dump(config | {"model": change(config["model"])}))


class Lenient(pickle.Unpickler):
    """For Megatron's own classes, of which this process has another version. What holds them is dropped."""

    def find_class(self, module, name):
        return MagicMock() if module.startswith("megatron.") else super().find_class(module, name)


def without_args(file):
    loaded = torch.load(file, weights_only=False, pickle_module=SimpleNamespace(Unpickler=Lenient, __name__="pickle"))
    (common,) = loaded if isinstance(loaded, list) else [loaded]
    return {key: value for key, value in common.items() if key not in ("args", "rerun_state_machine")}


def remove_args(tag):
    if (tag / "common.pt").exists():
        torch.save(without_args(tag / "common.pt"), tag / "common.pt")
        return
    metadata = pickle.loads((tag / ".metadata").read_bytes())
    place = next(place for index, place in metadata.storage_data.items() if index.fqn.startswith("common_state/"))
    with (tag / place.relative_path).open("r+b") as file:
        file.seek(place.offset)
        record = io.BytesIO()
        torch.save([without_args(io.BytesIO(file.read(place.length)))], record)
        place.offset, place.length = file.seek(0, io.SEEK_END), file.write(record.getvalue())
    (tag / ".metadata").write_bytes(pickle.dumps(metadata))


def as_bridge_saves(megatron, folder, flags, form):
    megatron.losses(2, flags, f"--exit-interval 3 --save {folder}")
    remove_args(folder / "iter_0000003")
    edit_model(folder / "iter_0000003", lambda model: form(model | {"vocab_size": VOCAB, "should_pad_vocab": True}))
    return folder / "iter_0000003"


@pytest.mark.parametrize(("kind", "form"), [("llama", flat), ("qwen3_moe", flat), ("deepseek_v3", nested)])
def test_its_settings_stand_for_args(ckptfs, megatron, tmp_path, kind, form):
    tag = as_bridge_saves(megatron, tmp_path, f"{FLAGS[kind]} --te-keys --no-save-optim", form)
    view = ckptfs.mount(tmp_path, **AS_HF)
    assert (opened(view).config.model_type, opened(view).config.vocab_size) == (kind, VOCAB)
    assert_logits(hf_logits(view), megatron.logits(1, tmp_path, FLAGS[kind], "--te-keys --finetune"))

    edit_model(tag, lambda model: model | {"_target_": "megatron.bridge.models.gemma.Gemma3ModelProvider"})
    ckptfs.refuses(tmp_path, "_target_", **AS_HF)
    (tag / "run_config.yaml").write_text("model: [")
    ckptfs.refuses(tmp_path, "run_config.yaml", **AS_HF)


def test_its_buckets_are_read_and_its_configuration_stays(ckptfs, megatron, tmp_path):
    flags = f"{FLAGS['qwen3']} --use-distributed-optimizer"
    tag = as_bridge_saves(megatron, tmp_path, f"{flags} {TP2}", nested)
    view = ckptfs.mount(tmp_path, pp=2, strict="on")
    before, after = (yaml.safe_load((folder / "run_config.yaml").read_text()) for folder in (tag, view / tag.name))
    assert after == before | {"checkpoint": before["checkpoint"] | {"save_rng": False}}
    assert (view / tag.name / "train_state.pt").read_bytes() == (tag / "train_state.pt").read_bytes()

    cast = ckptfs.mount(tmp_path, format="torch_dist", dtype="bf16", optimizer="drop") / tag.name / "run_config.yaml"
    settings = yaml.safe_load(cast.read_text())["model"]["transformer"]
    assert (settings["bf16"], settings["params_dtype"]["_target_"]) == (True, "torch.bfloat16")

    want = megatron.losses(2, flags, TP2)
    got = megatron.losses(2, flags, PP2, f"--load {view}")
    assert got == pytest.approx({step: want[step] for step in (4, 5, 6)}, abs=2e-4)


@pytest.mark.parametrize("kind", ["llama", "qwen2_moe", "deepseek_v3"])
def test_a_converted_model_is_described_as_megatron_describes_it(ckptfs, megatron, tmp_path, kind):
    source = save(tmp_path / "hf", kind)
    view = ckptfs.mount(source, format="torch_dist", **{"as": "megatron"})
    megatron.losses(1, printed_flags(view.log()), f"--te-keys --exit-interval 1 --save {tmp_path / 'run'}")
    want = flat(yaml.safe_load((tmp_path / "run/iter_0000001/run_config.yaml").read_text())["model"])
    got = yaml.safe_load((view / "release/run_config.yaml").read_text())["model"]
    differing = {key for key in got if got[key] != want[key]}
    assert differing <= {"_target_", "transformer_layer_spec", "vocab_size", "should_pad_vocab"}

    bare = shutil.copytree(view, tmp_path / "bare")
    remove_args(bare / "release")
    assert_logits(hf_logits(ckptfs.mount(bare, **AS_HF)), hf_logits(source))
