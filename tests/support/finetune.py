"""Tiny transformers models of many kinds, the jobs that fine-tune them, and transformers as the judge of a view."""

import contextlib
import gc
import io
import json
import os

import torch
import transformers
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from support.ranks import run_ranks
from support.trees import assert_same, load

# Odd sizes on purpose: 67 rows divide by no number of ranks, and ZeRO has to pad.
TOKENS = {"vocab_size": 67, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = dict(
    TOKENS,
    hidden_size=32,
    intermediate_size=52,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=8,
    max_position_embeddings=32,
)
MODELS = {
    "qwen3": ("Qwen3ForCausalLM", dict(DECODER, tie_word_embeddings=True)),
    "gemma3": ("Gemma3ForCausalLM", dict(DECODER, sliding_window=4)),
    "qwen3_moe": ("Qwen3MoeForCausalLM", dict(DECODER, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24)),
    "gpt_neox": ("GPTNeoXForCausalLM", DECODER),
    "gpt2": ("GPT2LMHeadModel", dict(TOKENS, n_embd=32, n_layer=2, n_head=4, n_positions=32)),
    "t5": (
        "T5ForConditionalGeneration",
        dict(
            TOKENS, d_model=32, d_kv=8, d_ff=52, num_layers=1, num_heads=4, dropout_rate=0.0, decoder_start_token_id=0
        ),
    ),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": dict(DECODER, model_type="qwen3"),
            "image_token_index": 66,
            "image_seq_length": 4,
            "vision_config": {
                "model_type": "clip_vision_model",
                "hidden_size": 16,
                "intermediate_size": 20,
                "num_hidden_layers": 2,
                "num_attention_heads": 2,
                "image_size": 8,
                "patch_size": 4,
            },
        },
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        dict(
            TOKENS,
            d_model=32,
            encoder_layers=1,
            decoder_layers=1,
            encoder_attention_heads=4,
            decoder_attention_heads=4,
            encoder_ffn_dim=52,
            decoder_ffn_dim=52,
            num_mel_bins=8,
            max_source_positions=16,
            max_target_positions=16,
            decoder_start_token_id=1,
            begin_suppress_tokens=None,
        ),
    ),
    "distilbert": (
        "DistilBertForSequenceClassification",
        dict(TOKENS, dim=32, hidden_dim=52, n_layers=2, n_heads=4, max_position_embeddings=32),
    ),
}


def build(kind, **changes):
    """A random model in which no two tensors are equal, norms and biases included."""
    architecture, sizes = MODELS[kind]
    model_class = getattr(transformers, architecture)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**sizes | changes, architectures=[architecture]))
    with torch.no_grad():
        for param in model.parameters():
            param += 0.02 * torch.randn_like(param)
    return model.eval()


def published(folder, kind, **changes):
    """The folder that a job starts from."""
    build(kind, **changes).save_pretrained(folder)
    return folder


def train(job, ranks, **options):
    """Runs a module of jobs/ with these of its arguments, and returns the loss by step."""
    args = job.make_parser().parse_args(["--model", str(options["model"])])
    vars(args).update({key: str(value) if hasattr(value, "__fspath__") else value for key, value in options.items()})

    def run(_rank):
        os.environ["MASTER_ADDR"] = "127.0.0.1"  # accelerate asks for it, though the group is made
        gc.freeze()  # DeepSpeed collects often, and would walk all that was imported
        return job.train(args)

    return run_ranks(ranks, run)[0]


def trained(job, ranks, folder, **options):
    """Three steps, saved under folder/run. Returns the weights as the framework itself gathers them."""
    train(job, ranks, save=folder / "run", whole=folder / "whole.pt", **options)
    return load(folder / "whole.pt")


def assert_same_losses(resumed, continued):
    assert list(resumed) == [4, 5, 6]
    assert max(abs(resumed[step] - continued[step]) for step in resumed) < 1e-5


def masters(checkpoint):
    """What zero_to_fp32.py gives."""
    with contextlib.redirect_stdout(io.StringIO()):
        return {name: tensor.float() for name, tensor in get_fp32_state_dict_from_zero_checkpoint(checkpoint).items()}


def model_class(folder):
    return getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])


def logits(model):
    tokens = torch.arange(4, 16)[None]
    inputs = {model.main_input_name: tokens}
    if model.main_input_name == "input_features":
        inputs = {"input_features": torch.linspace(-1, 1, 256).view(1, 8, 32).to(model.dtype)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    with torch.no_grad():
        return model(**inputs).logits


def loaded(view, base):
    """What a plain from_pretrained makes of a view. No weight may be missing or left over."""
    model, report = model_class(base).from_pretrained(view, output_loading_info=True)
    assert not any(report.values()), report
    return model


def assert_holds(view, base, weights, dtype=torch.float32):
    """The view loads as the base model would with `weights` in it: every bit, and the logits."""
    want = model_class(base).from_pretrained(base, dtype=dtype)
    want.load_state_dict(weights)
    got = loaded(view, base)
    assert_same(dict(got.state_dict()), dict(want.state_dict()))
    assert_same(logits(got), logits(want))
