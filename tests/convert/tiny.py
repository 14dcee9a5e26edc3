"""Tiny models of transformers with random weights, and their logits."""

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

transformers.logging.disable_progress_bar()

VOCAB = 101  # a prime, so that every view has to pad it
TOKENS = torch.tensor([[3, 100, 41, 0, 77, 5, 5, 64, 19, 98, 27, 50]])

LLAMA = {
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
    "rms_norm_eps": 1e-3,
    "rope_theta": 50.0,
}
LLAMA_3_1 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
CONFIGS = {
    "gpt2": {"n_embd": 48, "n_layer": 4, "n_head": 6, "n_positions": 32, "layer_norm_epsilon": 1e-3},
    "llama": LLAMA,
    "mistral": LLAMA | {"sliding_window": 4},
    "qwen2": LLAMA | {"tie_word_embeddings": True},
    "qwen3": LLAMA | {"head_dim": 16},
    "bloom": {"hidden_size": 48, "n_layer": 4, "n_head": 6, "layer_norm_epsilon": 1e-3},
    "gpt_neox": {
        "hidden_size": 48,
        "intermediate_size": 192,
        "num_hidden_layers": 4,
        "num_attention_heads": 6,
        "max_position_embeddings": 32,
        "layer_norm_eps": 1e-3,
        "rotary_pct": 0.5,
        "rotary_emb_base": 50,
    },
}


def randomize(module, seed=0):
    """Weights large enough for any mix-up to show in the logits, in norms and biases too."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in module.parameters():
        parameter.data = torch.randn(parameter.shape, generator=generator) * 0.3
    return module.eval().requires_grad_(False)


def tiny(model_type, **changes):
    settings = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2} | CONFIGS[model_type] | changes
    return randomize(AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings)))


def saved(model, folder, **how):
    model.save_pretrained(folder, **how)
    return folder


def logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model(tokens).logits


def opened(folder, **how):
    """from_pretrained, with no tensor missing or left over."""
    model, report = AutoModelForCausalLM.from_pretrained(str(folder), output_loading_info=True, **how)
    assert not any(report.values()), report
    return model.eval()


def assert_logits(got, want, atol=2e-5):
    torch.testing.assert_close(got, want, rtol=1e-5, atol=atol)
