"""torchtitan's models need a GPU. torch.distributed.checkpoint judges, against tensors arranged as it has them."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from transformers import AutoConfig

from pretraining.models import ROPE, save, save_with_prediction
from support.trees import assert_same

PLAIN = {
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attention.wo",
    "self_attn.q_norm": "attention.q_norm",
    "self_attn.k_norm": "attention.k_norm",
    "self_attn.q_a_proj": "attention.wq_a",
    "self_attn.q_a_layernorm": "attention.q_norm",
    "self_attn.q_b_proj": "attention.wq_b",
    "self_attn.kv_a_proj_with_mqa": "attention.wkv_a",
    "self_attn.kv_a_layernorm": "attention.kv_norm",
    "enorm": "enorm",
    "hnorm": "hnorm",
    "eh_proj": "eh_proj",
    "shared_head.norm": "mtp_norm",
}


def attention(old, config, version):
    if "self_attn.kv_b_proj" in old:
        return {f"attention.{'inner_attention.' * (version == 4)}wkv_b.weight": old["self_attn.kv_b_proj"]}
    q, k, v = (old[f"self_attn.{part}_proj"] for part in "qkv")
    if config.model_type == "llama":
        q, k = (x.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2) for x in (q, k))
    if version < 4:
        return {f"attention.{'qkv_linear.' * (version == 3)}w{name}.weight": x for name, x in zip("qkv", (q, k, v))}
    groups = [x.unflatten(0, (config.num_key_value_heads, -1)) for x in (q, k, v)]
    return {"attention.qkv_linear.wqkv.weight": torch.cat(groups, 1).flatten(0, 1)}


def mlp(old, source, target, version):
    gate, up, down = (old[f"{source}.{part}_proj"] for part in ("gate", "up", "down"))
    parts = {"w13": torch.stack([gate, up])} if version == 4 else {"w1": gate, "w3": up}
    return {f"{target}.{name}.weight": tensor for name, tensor in (parts | {"w2": down}).items()}


def experts(old, version):
    module, count = "feed_forward" if version == 4 else "moe", len(old["mlp.gate"])
    gate, up, down = (
        torch.stack([old[f"mlp.experts.{e}.{part}_proj"] for e in range(count)]) for part in ("gate", "up", "down")
    )
    new = {
        2: {"experts.w1": gate, "experts.w3": up, "experts.w2": down},
        3: {
            f"routed_experts.inner_experts.{name}": x
            for name, x in [("w1_EFD", gate), ("w3_EFD", up), ("w2_EDF", down)]
        },
        4: {"routed_experts.w13.weight": torch.stack([gate, up], 1), "routed_experts.w2.weight": down},
    }[version] | {"router.gate.weight": old["mlp.gate"]}
    if "mlp.gate.e_score_correction_bias" in old:
        new["expert_bias" if version == 2 else "expert_bias_E"] = old["mlp.gate.e_score_correction_bias"]
        new |= mlp(old, "mlp.shared_experts", "shared_experts", version)
    return {f"{module}.{name}": tensor for name, tensor in new.items()}


def titan_tensors(folder, version):
    """As torchtitan 0.`version` holds them."""
    config, hf = AutoConfig.from_pretrained(folder), load_file(folder / "model.safetensors")
    words = hf["model.embed_tokens.weight"]
    head = "output.weight" if version == 2 else "lm_head.weight"
    state = {
        "tok_embeddings.weight": words,
        "norm.weight": hf["model.norm.weight"],
        head: hf.get("lm_head.weight", words),
    }
    for layer in range(5 if "model.layers.4.enorm.weight" in hf else 4):
        prefix = f"model.layers.{layer}."
        old = {key.removeprefix(prefix).removesuffix(".weight"): x for key, x in hf.items() if key.startswith(prefix)}
        new = {f"{name}.weight": old[key] for key, name in PLAIN.items() if key in old} | attention(
            old, config, version
        )
        new |= experts(old, version) if "mlp.gate" in old else mlp(old, "mlp", "feed_forward", version)
        state |= {f"{'mtp_layers.0' if layer == 4 else f'layers.{layer}'}.{name}": x for name, x in new.items()}
    return state


KINDS = ["llama", "qwen3", "qwen3_moe", "deepseek_v3"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_view_has_what_the_job_asks_for(ckptfs, tmp_path, kind):
    source = (save_with_prediction if kind == "deepseek_v3" else save)(tmp_path, kind)
    want = titan_tensors(source, 4)
    view = ckptfs.mount(source, strict="on", **{"as": "torchtitan"})
    assert set(dcp.FileSystemReader(view.path).read_metadata().state_dict_metadata) == set(want)
    got = {name: torch.zeros_like(tensor) for name, tensor in want.items()}
    dcp.load(got, checkpoint_id=view.path)
    assert_same(got, want)
    back = ckptfs.mount(view, config=source, strict="on", **{"as": "hf"})
    assert_same(load_file(back / "model.safetensors"), load_file(source / "model.safetensors"), ordered=False)


@pytest.mark.parametrize("version", [2, 3, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_opens_with_its_configuration(ckptfs, tmp_path, kind, version):
    source, step = save(tmp_path / "hf", kind), tmp_path / "run/step-10"
    state = titan_tensors(source, version)
    moments = {f"state.{key}.exp_avg": torch.randn_like(value) for key, value in state.items()}
    dcp.save(state | {"optimizer": moments, "train_state": {"step": 10}}, checkpoint_id=step)
    ckptfs.refuses(step, "config=", **{"as": "hf"})
    view = ckptfs.mount(step.parent, config=source, strict="on", **{"as": "hf"})
    got, want = load_file(view / "model.safetensors"), load_file(source / "model.safetensors")
    assert_same({name: got[name] for name in want}, want)
    assert AutoConfig.from_pretrained(view.path).rope_parameters["rope_theta"] == 500


@pytest.mark.parametrize(
    ("kind", "words"), [("mixtral", "only in Qwen3"), ("smollm3", "rotary_layers"), ("phi3", "rotary_fraction")]
)
def test_a_model_that_it_lacks_is_refused(ckptfs, tmp_path, kind, words):
    ckptfs.refuses(save(tmp_path, kind), words, **{"as": "torchtitan"})


def test_the_choice_bias_of_an_older_qwen3_is_not_dropped_in_silence(ckptfs, tmp_path):
    source = save(tmp_path / "hf", "qwen3_moe")
    biases = {f"layers.{layer}.moe.expert_bias": torch.randn(6) for layer in range(4)}
    dcp.save(titan_tensors(source, 2) | biases, checkpoint_id=tmp_path / "step")
    ckptfs.refuses(tmp_path / "step", "ignore=expert_bias", config=source, **{"as": "hf"})
    view = ckptfs.mount(tmp_path / "step", config=source, ignore="expert_bias", strict="on", **{"as": "hf"})
    assert_same(load_file(view / "model.safetensors"), load_file(source / "model.safetensors"), ordered=False)


def test_experts_of_glm_are_refused(ckptfs, tmp_path):
    source = save(tmp_path, "glm4_moe", attention_bias=False, rope_parameters=ROPE | {"partial_rotary_factor": 1.0})
    ckptfs.refuses(source, "router_choice_bias=true", **{"as": "torchtitan"})
