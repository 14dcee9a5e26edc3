"""Megatron Core's own GPTModel and optimizers, on the CPU. Everything here runs in a forked gloo rank."""

from contextlib import nullcontext
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig


def on_cpu(make):
    def made(*args, **how):
        return make(*args, **how | ({"device": "cpu"} if how.get("device") == "cuda" else {}))

    return made


def stand_in_for_cuda():
    """Megatron names the device and its generator outright. With no dropout, nothing draws from that."""
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.Stream = MagicMock()
    torch.cuda.synchronize = MagicMock()
    torch.Tensor.cuda = lambda tensor, *args, **how: tensor
    cast = torch.Tensor.type
    torch.Tensor.type = lambda tensor, *to: cast(tensor, *to) if to else cast(tensor).replace(".", ".cuda.")
    for name in ("tensor", "zeros", "ones", "empty", "arange", "full"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    tensor_parallel.get_cuda_rng_tracker().fork = lambda *args: nullcontext()


class Rank:
    """One process of a job whose settings come from a checkpoint's `args`."""

    def __init__(self, model, args):
        stand_in_for_cuda()
        self.vpp = args.virtual_pipeline_model_parallel_size
        sizes = {
            "tensor_model_parallel_size": args.tensor_model_parallel_size,
            "pipeline_model_parallel_size": args.pipeline_model_parallel_size,
            "virtual_pipeline_model_parallel_size": self.vpp,
            "expert_model_parallel_size": args.expert_model_parallel_size,
        }
        parallel_state.initialize_model_parallel(**sizes)
        self.place = (
            parallel_state.get_tensor_model_parallel_rank(),
            parallel_state.get_pipeline_model_parallel_rank(),
            parallel_state.get_expert_model_parallel_rank(),
        )
        self.saves = parallel_state.get_expert_data_parallel_rank() == 0
        self.config = TransformerConfig(
            num_layers=args.num_layers,
            hidden_size=args.hidden_size,
            ffn_hidden_size=model.inner,
            num_attention_heads=args.num_attention_heads,
            num_query_groups=model.groups,
            gated_linear_unit=args.swiglu,
            num_moe_experts=args.num_experts,
            add_bias_linear=model.biased,
            num_layers_in_first_pipeline_stage=args.decoder_first_pipeline_num_layers,
            num_layers_in_last_pipeline_stage=args.decoder_last_pipeline_num_layers,
            pipeline_model_parallel_layout=args.pipeline_model_parallel_layout,
            params_dtype=model.dtype,
            pipeline_dtype=model.dtype,
            bf16=model.dtype == torch.bfloat16,
            use_cpu_initialization=True,
            perform_initialization=False,
            **sizes,
        )
        self.chunks = [self.build(args, turn).to(model.dtype).eval() for turn in range(self.vpp or 1)]
        self.keys = [f"model{turn}" for turn in range(self.vpp)] if self.vpp else ["model"]

    def build(self, args, turn):
        return GPTModel(
            self.config,
            get_gpt_layer_local_spec(num_experts=args.num_experts),
            vocab_size=args.padded_vocab_size,
            max_sequence_length=8,
            pre_process=turn == 0 and self.place[1] == 0,
            post_process=turn == (self.vpp or 1) - 1 and self.place[1] == args.pipeline_model_parallel_size - 1,
            share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
            parallel_output=False,
            vp_stage=turn if self.vpp else None,
        )

    def load_weights(self, state):
        for chunk, key in zip(self.chunks, self.keys):
            chunk.load_state_dict(state[key], strict=True)

    def weights(self):
        return {key: chunk.state_dict_for_save_checkpoint() for chunk, key in zip(self.chunks, self.keys)}

    @torch.no_grad()
    def logits(self, tokens):
        """Runs the pipeline. Only the last stage returns anything."""
        positions = torch.arange(tokens.shape[1]).expand_as(tokens)
        mask = torch.ones(1, 1, tokens.shape[1], tokens.shape[1]).triu(1).bool()
        for chunk in self.chunks:
            if not chunk.pre_process:
                hidden = torch.empty(*tokens.T.shape, self.config.hidden_size)
                dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
                chunk.set_input_tensor(hidden)
            output = chunk(tokens, positions, mask)
            if chunk.post_process:
                return output
            dist.send(output.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
        return None

    def optimizer(self, distributed, **settings):
        """Adam, with its state in place."""
        how = DistributedDataParallelConfig(use_distributed_optimizer=distributed, grad_reduce_in_fp32=True)
        wrapped = [DistributedDataParallel(self.config, how, chunk) for chunk in self.chunks]
        config = OptimizerConfig(
            lr=0.0,
            bf16=self.config.bf16,
            params_dtype=self.config.params_dtype,
            use_distributed_optimizer=distributed,
            **settings,
        )
        chain = get_megatron_optimizer(config, wrapped)
        for part in chain.chained_optimizers:
            for group in part.optimizer.param_groups:
                for main in group["params"]:
                    main.grad = torch.zeros_like(main)
            part.optimizer.step()
            part.optimizer.zero_grad()
        return chain

    def optimizer_tensors(self, chain):
        """Yields (turn, name, kind, the rank's part of that tensor, the elements that it covers)."""
        for turn, chunk in enumerate(self.chunks):
            for name, param in chunk.named_parameters():
                for part in chain.chained_optimizers:
                    main = getattr(param, "main_param", param)
                    if main not in part.optimizer.state:
                        continue
                    span = slice(None)
                    if chain.config.use_distributed_optimizer:
                        mine = part._get_model_param_range_map(param)["param"]
                        span = slice(mine.start, mine.end)
                    if main is not param:
                        yield turn, name, "master", main.data.view(-1), span
                    for kind in ("exp_avg", "exp_avg_sq"):
                        yield turn, name, kind, part.optimizer.state[main][kind].view(-1), span
