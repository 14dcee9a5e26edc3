"""Megatron Core's own GPTModel on the CPU, built from a checkpoint's args alone. For use inside run_ranks."""

import contextlib
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.transformer import TransformerConfig

COPIED = [
    "num_layers",
    "hidden_size",
    "ffn_hidden_size",
    "num_attention_heads",
    "num_query_groups",
    "kv_channels",
    "normalization",
    "add_bias_linear",
    "add_qkv_bias",
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
]


def join(mp, pp):
    """Forms the groups, and points the few calls that assume a GPU at the CPU. Returns this rank's folder."""
    torch.cuda.current_device = lambda: "cpu"
    torch.Tensor.cuda = lambda self: self
    CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    parallel_state.initialize_model_parallel(mp, pp)
    stage = f"_{parallel_state.get_pipeline_model_parallel_rank():03d}" if pp > 1 else ""
    return f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02d}{stage}"


def build(args):
    gelu = partial(F.gelu, approximate="tanh") if args.bias_gelu_fusion else F.gelu
    config = TransformerConfig(
        **{name: getattr(args, name) for name in COPIED},
        layernorm_epsilon=args.norm_epsilon,
        gated_linear_unit=args.swiglu,
        activation_func=F.silu if args.swiglu else gelu,
        num_layers_in_first_pipeline_stage=args.decoder_first_pipeline_num_layers,
        num_layers_in_last_pipeline_stage=args.decoder_last_pipeline_num_layers,
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
        perform_initialization=False,
    )
    rotary = {}
    if args.position_embedding_type == "rope":
        rotary = {"rotary_base": args.rotary_base, "rotary_percent": args.rotary_percent}
        if args.use_rope_scaling:
            rotary |= {"rope_scaling": True, "rope_scaling_factor": args.rope_scaling_factor}
    return GPTModel(
        config,
        get_gpt_layer_local_spec(normalization=args.normalization),
        args.padded_vocab_size,
        args.max_position_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        parallel_output=False,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        **rotary,
    ).eval()


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def forward(model, args, tokens):
    """The logits on the last stage, and None on the others. Megatron would make a window's mask on a GPU."""
    length = tokens.shape[1]
    if not model.pre_process:
        hidden = torch.empty(length, 1, model.config.hidden_size)
        dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
        model.set_input_tensor(hidden)
    seen = torch.ones(length, length, dtype=torch.bool).tril()
    if args.window_size:
        seen = seen.triu(-args.window_size[0])
    output = model(tokens, torch.arange(length)[None], ~seen[None, None])
    if model.post_process:
        return output
    dist.send(output.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
    return None
