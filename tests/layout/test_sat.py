"""SwissArmyTransformer's own models save the source, cut the expected shards, and load and run the view."""

import json

import pytest
import torch
from torch import nn

from convert import tiny
from support.judges import import_sat
from support.models import noise, piece, save_files, shard_name
from support.ranks import run_ranks
from support.trees import assert_same, load

sat = import_sat()

from sat.model import GLM130B, BaseModel, GLMModel  # noqa: E402
from sat.model.finetune.lora2 import LoraMixin  # noqa: E402
from sat.model.official import ChatGLMModel, GPT2Model  # noqa: E402
from sat.training.model_io import load_checkpoint, save_checkpoint  # noqa: E402

SIZES = {"num_layers": 1, "hidden_size": 48, "num_attention_heads": 12, "vocab_size": 1008, "max_sequence_length": 8}
MODELS = {  # name: class, family, settings
    "glm": (GLMModel, "sat", {}),
    "chatglm": (ChatGLMModel, "sat", {}),
    "small-vocabulary": (GPT2Model, "sat", {"vocab_size": 50}),
    "grouped-gated-experts": (
        BaseModel,
        "sat",
        {"num_multi_query_heads": 6, "hidden_size_per_attention_head": 8, "is_gated_mlp": True, "num_experts": 2},
    ),
    "cross-attention": (BaseModel, "sat", {"is_decoder": True, "row_parallel_linear_final_bias": False}),
    "glm-130b": (GLM130B, "glm-130b", {"inner_hidden_size": 120, "fp16": False}),
}


@pytest.fixture(autouse=True)
def fp32_on_the_cpu(monkeypatch):
    """GLM130B puts its rotary table on the current GPU, and its attention weights in fp16."""
    monkeypatch.setattr(torch.Tensor, "half", torch.Tensor.float)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")


def build(kind, mp):
    cls, _, settings = MODELS[kind]
    args = cls.get_args(**SIZES | settings, model_parallel_size=mp, mode="inference", device="cpu", skip_init=True)
    return cls(args).float().eval(), args


def in_one_rank(function):
    return run_ranks(1, lambda _: function())[0]


def cut(kind, module, name, whole, mp):
    """Every rank's piece of one tensor, as the layer that holds it would cut it."""
    if kind == "glm-130b" and ("query_key_value" in name or "h_to_4h" in name):
        # These layers' own strides do not describe how GLM130B's mixins read them.
        return [piece(whole, 0, mp, rank, sections=2 if "h_to_4h" in name else 1) for rank in range(mp)]
    if not hasattr(module, "partition"):
        return [whole] * mp
    weights, biases = module.partition(mp)
    return weights if name.endswith("weight") else biases


def shards(kind, *sizes):
    """{mp: each rank's state dict}, all cut from one whole model."""
    model, _ = build(kind, 1)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(noise(name, *parameter.shape) / 4)
    result = {mp: [{} for _ in range(mp)] for mp in sizes}
    for name, whole in model.state_dict().items():
        for mp in sizes:
            for shard, part in zip(
                result[mp], cut(kind, model.get_submodule(name.rpartition(".")[0]), name, whole, mp)
            ):
                shard[name] = part.clone()
    return result


def save(kind, folder, weights):
    def job(rank):
        model, args = build(kind, len(weights))
        model.load_state_dict(weights[rank])
        args.save = str(folder)
        save_checkpoint(7, model, None, None, args)

    run_ranks(len(weights), job)
    return folder


def pretrained(kind, folder):
    if kind != "glm-130b":
        return MODELS[kind][0].from_pretrained(str(folder), args=None, overwrite_args={"fp16": False})[0]
    model, args = build(kind, torch.distributed.get_world_size())  # from_pretrained cannot build this class
    load_checkpoint(model, args, load_path=str(folder))
    return model


def logits(kind, folder):
    model = pretrained(kind, folder)
    tokens, positions = torch.arange(0, 48, 8).unsqueeze(0), torch.arange(6).unsqueeze(0)
    if kind in ("glm", "chatglm"):
        positions = torch.stack([positions, positions // 2], dim=1)
    mask = torch.ones(1, 1, 1, 1)  # every token sees all
    encoded = {"encoder_outputs": noise("encoded", 1, 3, 48), "cross_attention_mask": torch.ones(1, 1, 6, 3)}
    with torch.no_grad():
        return model.eval()(tokens, positions, mask, **encoded if kind == "cross-attention" else {})[0]


@pytest.mark.parametrize("kind", MODELS)
def test_sat_loads_the_view_and_computes_the_same(ckptfs, tmp_path, kind):
    weights = in_one_rank(lambda: shards(kind, 1, 2, 3, 6))
    source = save(kind, tmp_path, weights[2])
    config = json.loads((source / "model_config.json").read_text())
    mount = ckptfs.mount(source)
    assert f"a {MODELS[kind][1]} checkpoint" in mount.log()
    for mp in (1, 3, 6):
        view = mount / f"mp{mp}"
        assert json.loads((view / "model_config.json").read_text()) == config | {"model_parallel_size": mp}
        got = [load(path)["module"] for path in sorted((view / "7").iterdir())]
        assert_same(got, weights[mp], ordered=False)

    want = in_one_rank(lambda: logits(kind, mount / "mp1"))
    got = run_ranks(3, lambda _: logits(kind, mount / "mp3"))
    gathered = got[0] if got[0].shape == want.shape else torch.cat(got, dim=-1)
    assert want.std() > 0.01
    torch.testing.assert_close(gathered, want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("cls", "settings", "unrecorded"),
    [(GPT2Model, {}, {}), (BaseModel, {"layernorm_epsilon": 0.01}, {"activation": "'gelu_new'"})],
)
def test_as_hf(ckptfs, tmp_path, cls, settings, unrecorded):
    """BaseModel takes its activation from its caller, and saves no trace of it."""
    length = tiny.TOKENS.shape[1]

    def job():
        sizes = SIZES | settings | {"max_sequence_length": length}
        args = cls.get_args(**sizes, mode="inference", device="cpu", skip_init=True, save=str(tmp_path / "src"))
        model = tiny.randomize(cls(args).float())
        save_checkpoint(7, model, None, None, args)
        return model(tiny.TOKENS, torch.arange(length)[None], torch.ones(1, 1, length, length).tril())[0]

    want = in_one_rank(job)
    if unrecorded:
        ckptfs.refuses(tmp_path / "src", "does not record activation, which", **{"as": "hf"})
    (tmp_path / "rules.json").write_text(json.dumps({"facts": unrecorded}))
    mount = ckptfs.mount(tmp_path / "src", rules=tmp_path / "rules.json", **{"as": "hf"})
    tiny.assert_logits(tiny.logits(tiny.opened(mount)), want)


@pytest.fixture(scope="module")
def grouped():
    return in_one_rank(lambda: shards("grouped-gated-experts", 1))[1][0]


def save_by_hand(folder, weights, **config):
    save_files(folder / "1", [{"module": weights}])
    (folder / "latest").write_text("1")
    (folder / "model_config.json").write_text(json.dumps(SIZES | MODELS["grouped-gated-experts"][2] | config))
    return folder


def test_lora_that_is_not_merged_is_served_at_its_own_size_only(ckptfs, tmp_path):
    def job(rank):
        model, args = build("cross-attention", 2)
        model.add_mixin("lora", LoraMixin(1, r=4), reinit=True)
        for name, parameter in model.named_parameters():
            is_own = "matrix" in name or getattr(parameter, "model_parallel", False)
            parameter.data = noise(f"{name} {rank if is_own else 0}", *parameter.shape)
        args.save = str(tmp_path)
        save_checkpoint(7, model, None, None, args)
        return model.state_dict()

    weights = run_ranks(2, job)
    mount = ckptfs.mount(tmp_path, dtype="bf16", strict="on")
    for rank in range(2):
        (path,) = mount.path.glob(f"*/{shard_name(rank)}")
        assert_same(
            load(path)["module"], {name: part.bfloat16() for name, part in weights[rank].items()}, ordered=False
        )
    ckptfs.refuses(tmp_path, "LoRA is not merged", "valid sizes: 2", mp=1)


def test_more_ranks_than_key_value_heads_are_refused(ckptfs, tmp_path, grouped):
    ckptfs.refuses(save_by_hand(tmp_path, grouped), "6 key-value heads", "valid sizes: 1 2 3 6", mp=12)


def test_a_size_that_the_configuration_left_out_is_added(ckptfs, tmp_path, grouped):
    mount = ckptfs.mount(save_by_hand(tmp_path, grouped), mp=2)
    assert json.loads((mount / "model_config.json").read_text())["model_parallel_size"] == 2
    assert (mount / "1" / shard_name(1)).exists()


def test_a_second_transformer_is_not_cut_by_the_first_ones_heads(ckptfs, tmp_path, grouped):
    vision = nn.Linear(16, 48).state_dict(prefix="mixins.vit.transformer.layers.0.attention.query_key_value.")
    ckptfs.refuses(save_by_hand(tmp_path, grouped | vision), "rules=FILE", "one_transformer", mp=2)
