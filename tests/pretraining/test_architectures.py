"""Each architecture between transformers and Megatron-LM's own trainer and loader."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from convert.tiny import opened
from pretraining.models import (
    EP2,
    FLAGS,
    ROPE,
    SETTINGS,
    TP2,
    VOCAB,
    YARN,
    assert_logits,
    build,
    edit_config,
    hf_logits,
    save,
    save_with_prediction,
)
from support.megatron_lm import printed_flags
from support.mounts import listing
from support.trees import assert_same

AS_HF = {"as": "hf", "strict": "on"}
AS_MEGATRON = {"as": "megatron", "strict": "on"}
AS_DISTRIBUTED = AS_MEGATRON | {"format": "torch_dist"}


def has_experts(kind):
    return "--num-experts" in FLAGS.get(kind, "")


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_job_with_just_the_printed_flags_loads_it_at_any_size(ckptfs, megatron, tmp_path, kind):
    view = ckptfs.mount(save(tmp_path, kind), **AS_DISTRIBUTED)
    sizes = f"{TP2} {EP2} --expert-tensor-parallel-size 1" if has_experts(kind) else TP2
    assert_logits(megatron.logits(2, view, printed_flags(view.log()), sizes, "--te-keys"), hf_logits(tmp_path))

    back = ckptfs.mount(view, config=tmp_path, **AS_HF)
    assert opened(back).config.model_type == kind
    assert_logits(hf_logits(back), hf_logits(tmp_path))


@pytest.mark.parametrize("kind", ["qwen2_moe", "deepseek_v3", "gpt_oss", "gpt_bigcode"])
def test_per_rank_files(ckptfs, megatron, tmp_path, kind):
    sizes = {"mp": 1 if kind == "gpt_oss" else 2, "ep": 2 if has_experts(kind) else 1}
    view = ckptfs.mount(save(tmp_path, kind), dialect="local", **sizes, **AS_MEGATRON)
    assert_logits(megatron.logits(sizes["mp"] * sizes["ep"], view, printed_flags(view.log())), hf_logits(tmp_path))
    original = load_file(tmp_path / "model.safetensors")
    for source in view, ckptfs.mount(tmp_path, pp=2, **sizes, **AS_MEGATRON):
        assert_same(load_file(ckptfs.mount(source, **AS_HF) / "model.safetensors"), original, ordered=False)


@pytest.mark.parametrize("kind", FLAGS)
def test_what_megatron_trained_runs_in_transformers(ckptfs, megatron, tmp_path, kind):
    sizes = EP2 if has_experts(kind) else TP2
    megatron.losses(2, FLAGS[kind], sizes, f"--te-keys --use-distributed-optimizer --exit-interval 2 --save {tmp_path}")
    view = ckptfs.mount(tmp_path, vocab=VOCAB, **AS_HF)
    assert opened(view).config.model_type == kind
    flags = printed_flags(ckptfs.run("inspect", tmp_path, "-o", "format=torch_dist,optimizer=drop").stdout)
    assert_logits(hf_logits(view), megatron.logits(1, tmp_path, flags, "--te-keys"))


@pytest.mark.parametrize(
    ("kind", "changes", "flags"),
    [
        ("qwen3_moe", {}, "--moe-layer-freq [1,1,1,1]"),
        ("qwen3_moe", {"decoder_sparse_step": 2, "norm_topk_prob": False}, ""),
        ("qwen3", {"rope_parameters": YARN}, ""),
        ("deepseek_v3", {"n_group": 1, "topk_group": 1, "rope_parameters": YARN | {"beta_fast": 1.0}}, ""),
        ("deepseek_v2", {"topk_method": "group_limited_greedy", "num_experts_per_tok": 3, "rope_parameters": ROPE}, ""),
        ("gpt_bigcode", {"multi_query": False}, ""),
    ],
)
def test_other_settings(ckptfs, megatron, tmp_path, kind, changes, flags):
    view = ckptfs.mount(save(tmp_path, kind, **changes), **AS_DISTRIBUTED)
    assert_logits(megatron.logits(1, view, printed_flags(view.log()), flags, "--te-keys"), hf_logits(tmp_path))


def test_experts_with_biases_are_not_cut(ckptfs, tmp_path):
    ckptfs.refuses(save(tmp_path, "gpt_oss"), "biases", "format=torch_dist", mp=2, **AS_MEGATRON)
    flags = printed_flags(ckptfs.run("inspect", tmp_path, "-o", "as=megatron,format=torch_dist").stdout)
    assert "--expert-tensor-parallel-size 1" in " ".join(flags)
    assert "--moe-router-num-groups" not in flags


def test_the_flags_of_the_model_are_needed(ckptfs, megatron, tmp_path):
    view = ckptfs.mount(save(tmp_path, "qwen3"), **AS_DISTRIBUTED)
    flags = [flag for flag in printed_flags(view.log()) if flag != "--qk-layernorm"]
    assert (megatron.logits(1, view, flags)[:, :VOCAB] - hf_logits(tmp_path)).abs().max() > 0.1


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "deepseek_v3"])
def test_stacked_experts_give_the_same_view(ckptfs, tmp_path, kind):
    apart, stacked = save(tmp_path / "apart", kind), save(tmp_path / "stacked", kind)
    tensors = build(kind).state_dict()
    assert "model.layers.1.mlp.experts.gate_up_proj" in tensors
    save_file(dict(tensors), stacked / "model.safetensors")
    one, other = (ckptfs.mount(source, **AS_DISTRIBUTED) / "release/__0_0.distcp" for source in (apart, stacked))
    assert one.read_bytes() == other.read_bytes()


def test_kimi_k2_is_a_deepseek_v3(ckptfs, tmp_path):
    want = hf_logits(save(tmp_path, "deepseek_v3"))
    published = {
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "moe_layer_freq": 1,
        "ep_size": 1,
        "seq_aux": True,
    }
    code = {
        "AutoModel": "modeling_deepseek.DeepseekV3Model",
        "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
    }
    edit_config(tmp_path, model_type="kimi_k2", auto_map=code, **published)
    assert_logits(hf_logits(ckptfs.mount(ckptfs.mount(tmp_path, **AS_DISTRIBUTED), config=tmp_path, **AS_HF)), want)
    edit_config(tmp_path, auto_map={"AutoModelForCausalLM": "modeling_mine.Mine"})
    ckptfs.refuses(tmp_path, "auto_map", **AS_MEGATRON)


def expected_prediction_loss(folder, tokens):
    """DeepSeek-V3's report, with transformers' own layer. Megatron leaves out the last label."""
    tensors = load_file(folder / "model.safetensors")
    model = AutoModelForCausalLM.from_pretrained(folder, num_hidden_layers=5).model
    layer, inputs = model.layers[4], tokens[:, :-1]
    del model.layers[4]

    def norm(name, values):
        return torch.nn.functional.rms_norm(values, [64], tensors[f"model.layers.4.{name}.weight"], 1e-6)

    following = norm("enorm", model.embed_tokens(tokens[:, 1:]))
    mixed = torch.cat([following, norm("hnorm", model(inputs, use_cache=False)[0])], -1)
    model.layers, model.norm = torch.nn.ModuleList([layer]), torch.nn.Identity()
    states = model(inputs_embeds=mixed @ tensors["model.layers.4.eh_proj.weight"].T, use_cache=False)[0]
    logits = norm("shared_head.norm", states) @ tensors["lm_head.weight"].T
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 2:].flatten()).item()


@pytest.mark.parametrize("kind", ["deepseek_v3", "glm4_moe"])
def test_multi_token_prediction(ckptfs, megatron, tmp_path, kind):
    source = save_with_prediction(tmp_path / "hf", kind)
    original = load_file(source / "model.safetensors")
    whole = ckptfs.mount(source, vocab_multiple=8, **AS_DISTRIBUTED)
    staged = ckptfs.mount(source, vocab_multiple=8, pp=2, dialect="local", **AS_MEGATRON)
    curve = megatron.losses(1, printed_flags(whole.log()), f"--te-keys --exit-interval 2 --load {whole}")
    assert megatron.losses(2, printed_flags(staged.log()), f"--exit-interval 2 --load {staged}") == pytest.approx(
        curve, abs=1e-4
    )
    for view in whole, staged:
        assert_same(load_file(ckptfs.mount(view, **AS_HF) / "model.safetensors"), original, ordered=False)

    (line,) = megatron.run("prediction", 1, printed_flags(whole.log()), f"--te-keys --load {whole}")
    with torch.no_grad():
        assert line["loss"] == pytest.approx(expected_prediction_loss(source, torch.arange(3, 20)[None]), abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("deepseek_v3", {"num_experts_per_tok": 6}, "router_group_best=2"),
        ("deepseek_v3", {"norm_topk_prob": False}, "router_normalizes=false"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v3", {"rms_norm_eps": 1e-5}, "ignore=latent_norm_eps"),
        ("deepseek_v3", {"rope_parameters": YARN | {"attention_factor": 2.0}}, "attention_factor"),
        ("deepseek_v3", {"rope_parameters": YARN | {"truncate": False}}, "yarn_truncates=false"),
        ("deepseek_v2", {"topk_method": "group_limited_greedy"}, "router_group_best=1"),
        ("qwen3_moe", {"use_sliding_window": True}, "use_sliding_window"),
        ("mixtral", {"num_experts_per_tok": 1}, "a single expert"),
        ("opt", {"word_embed_proj_dim": 32}, "word_embed_proj_dim"),
        ("opt", {"activation_function": "relu"}, "activation=relu"),
        ("opt", {"do_layer_norm_before": False}, "norm_after=true"),
        ("falcon", {"parallel_attn": True}, "parallel_residual=true"),
        ("falcon", {"alibi": True}, "alibi"),
    ],
)
def test_what_megatron_would_compute_otherwise_is_refused(ckptfs, tmp_path, kind, changes, words):
    ckptfs.refuses(save(tmp_path, kind, **changes), words, **AS_MEGATRON)
    assert listing(ckptfs.mount(tmp_path, **AS_HF)) == listing(tmp_path)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (f"{FLAGS['mixtral']} --moe-router-score-function sigmoid", "router_kind=sigmoid"),
        (FLAGS["gpt_oss"].replace("--no-bias-gelu-fusion", ""), "bias_gelu_fusion"),
        (f"{FLAGS['deepseek_v3']} --norm-epsilon 1e-5", "ignore=latent_norm_eps"),
        (
            f"{FLAGS['mixtral']} --moe-router-topk 1 --moe-router-pre-softmax --moe-apply-probs-on-input",
            "moe_apply_probs_on_input",
        ),
    ],
    ids=["sigmoid", "clamp before bias", "epsilon of latents", "scores on the input"],
)
def test_what_transformers_would_compute_otherwise_is_refused(ckptfs, megatron, tmp_path, flags, words):
    megatron.losses(2, flags, EP2, f"--exit-interval 1 --no-save-optim --save {tmp_path}")
    ckptfs.refuses(tmp_path, words, vocab=VOCAB, **AS_HF)
