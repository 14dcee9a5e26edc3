"""Tiny models of today's architectures: transformers' settings, and the flags that build the same in Megatron-LM."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from convert.tiny import opened
from support.megatron_lm import TOKENS

transformers.logging.disable_progress_bar()

VOCAB = 200
TP2, PP2, EP2 = (f"--{kind}-model-parallel-size 2" for kind in ("tensor", "pipeline", "expert"))

SIZES = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 8, "max_position_embeddings": 64}
ROPE = {"rope_type": "default", "rope_theta": 500.0}
YARN = ROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA = SIZES | {
    "intermediate_size": 96,
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "rope_parameters": ROPE,
}
QWEN_EXPERTS = LLAMA | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
DEEPSEEK_EXPERTS = LLAMA | {
    "n_routed_experts": 12,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 24,
    "n_shared_experts": 2,
    "num_experts_per_tok": 4,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
LATENT = {"num_key_value_heads": 8, "kv_lora_rank": 20, "qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "v_head_dim": 6}
HALF_ROPE = {"rope_parameters": ROPE | {"partial_rotary_factor": 0.5}}

# Those that Megatron Core can express.
SETTINGS = {
    "llama": LLAMA,
    "qwen3": LLAMA | {"head_dim": 12, "tie_word_embeddings": True},
    "qwen3_moe": QWEN_EXPERTS | {"head_dim": 12, "norm_topk_prob": True},
    "qwen2_moe": QWEN_EXPERTS | {"shared_expert_intermediate_size": 56, "mlp_only_layers": [2]},
    "mixtral": LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "glm4_moe": DEEPSEEK_EXPERTS | HALF_ROPE | {"head_dim": 12, "attention_bias": True, "use_qk_norm": True},
    "deepseek_v3": DEEPSEEK_EXPERTS
    | LATENT
    | {"q_lora_rank": 24, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "deepseek_v2": DEEPSEEK_EXPERTS
    | LATENT
    | {"q_lora_rank": None, "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    "gpt_oss": LLAMA
    | {"head_dim": 12, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5, "swiglu_limit": 1.0}
    | {"rope_parameters": YARN | {"truncate": False}},
    "smollm3": LLAMA | {"no_rope_layer_interval": 2},
    "phi3": LLAMA | HALF_ROPE,
    "gpt_bigcode": SIZES | {"activation_function": "gelu"},
    "falcon": SIZES | {"parallel_attn": False, "rope_parameters": ROPE},
    "opt": SIZES | {"ffn_dim": 96, "activation_function": "gelu"},
}

BASE_FLAGS = f"""--vocab-size {VOCAB} --make-vocab-size-divisible-by 64 --hidden-size 64 --ffn-hidden-size 96
    --num-layers 4 --num-attention-heads 8 --max-position-embeddings 64 --init-method-std 0.15"""
MODERN = f"{BASE_FLAGS} --normalization RMSNorm --norm-epsilon 1e-6 --position-embedding-type rope --rotary-base 500"
GATED = f"{MODERN} --swiglu --disable-bias-linear"
GROUPED = "--group-query-attention --num-query-groups 4"
UNTIED = "--untie-embeddings-and-output-weights"
LLAMA_FLAGS = f"{GATED} {GROUPED} {UNTIED}"
QWEN_FLAGS = f"{LLAMA_FLAGS} --num-experts 6 --moe-router-topk 3 --moe-ffn-hidden-size 40"
SHARED = "--num-experts 12 --moe-layer-freq [0,1,1,1] --moe-ffn-hidden-size 24 --moe-shared-expert-intermediate-size 48"
SIGMOID = f"""{SHARED} --moe-router-topk 4 --moe-router-num-groups 3 --moe-router-group-topk 2
    --moe-router-score-function sigmoid --moe-router-topk-scaling-factor 2.5 --moe-router-enable-expert-bias
    --moe-router-bias-update-rate 0.1"""
LATENT_FLAGS = f"""{GATED} {UNTIED} --multi-latent-attention --qk-layernorm --kv-lora-rank 20 --qk-head-dim 10
    --qk-pos-emb-head-dim 8 --v-head-dim 6"""
FLAGS = {
    "llama": LLAMA_FLAGS,
    "qwen3": f"{GATED} {GROUPED} --qk-layernorm --kv-channels 12",
    "qwen3_moe": f"{QWEN_FLAGS} --qk-layernorm --kv-channels 12 --moe-router-pre-softmax",
    "qwen2_moe": f"""{QWEN_FLAGS} --add-qkv-bias --moe-layer-freq 2 --moe-shared-expert-intermediate-size 56
        --moe-shared-expert-gate""",
    "mixtral": f"{LLAMA_FLAGS} --num-experts 4 --moe-router-topk 2",
    "glm4_moe": f"{LLAMA_FLAGS} {SIGMOID} --rotary-percent 0.5",
    "deepseek_v3": f"""{LATENT_FLAGS} {SIGMOID} --q-lora-rank 24 --rope-type yarn --rotary-scaling-factor 4 --mscale 1
        --mscale-all-dim 1 --original-max-position-embeddings 16""",
    "deepseek_v2": f"""{LATENT_FLAGS} {SHARED} --rope-type rope --moe-router-topk 3 --moe-router-pre-softmax
        --moe-router-num-groups 4 --moe-router-group-topk 2""",
    "gpt_oss": f"""{MODERN} {GROUPED} {UNTIED} --num-experts 4 --quick-geglu --no-bias-gelu-fusion
        --glu-linear-offset 1 --activation-func-clamp-value 1 --softmax-type learnable --window-size 4,0
        --window-attn-skip-freq 2""",
    "smollm3": f"{LLAMA_FLAGS} --no-rope-freq 2",
    "phi3": f"{LLAMA_FLAGS} --rotary-percent 0.5",
    "gpt_bigcode": f"{BASE_FLAGS} --group-query-attention --num-query-groups 1",
    "falcon": f"""{BASE_FLAGS} --position-embedding-type rope --group-query-attention --num-query-groups 1
        --disable-bias-linear""",
}


def build(kind, settings=None, **changes):
    """Every tensor is random, norms and biases too, so that none can stand in for another."""
    torch.manual_seed(0)
    common = {"vocab_size": VOCAB, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(kind, **json.loads(json.dumps(common | (settings or SETTINGS[kind]) | changes)))
    model = AutoModelForCausalLM.from_config(config).eval()
    for name, tensor in model.state_dict().items():
        tensor.normal_(1 if re.search("norm.weight|ln_.*weight", name) else 0, 0.15)
    return model


def save(folder, kind, **changes):
    build(kind, **changes).save_pretrained(folder)
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_with_prediction(folder, kind):
    """As DeepSeek publishes it: a fifth layer, which transformers skips, with copies of the embedding and the head."""
    save(folder, kind, num_hidden_layers=5)
    edit_config(folder, num_hidden_layers=4, num_nextn_predict_layers=1)
    tensors = load_file(folder / "model.safetensors")
    extra = {name: torch.randn(64) for name in ("enorm", "hnorm", "shared_head.norm")} | {
        "eh_proj": torch.randn(64, 128) * 0.1,
        "embed_tokens": tensors["model.embed_tokens.weight"].clone(),
        "shared_head.head": tensors["lm_head.weight"].clone(),
    }
    tensors |= {f"model.layers.4.{name}.weight": tensor for name, tensor in extra.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@torch.no_grad()
def hf_logits(folder):
    return opened(folder)(TOKENS).logits[0]


def assert_logits(got, want):
    """Megatron has more of them, for the rows that pad its vocabulary."""
    torch.testing.assert_close(got[..., :VOCAB], want[..., :VOCAB], rtol=0, atol=2e-4)
