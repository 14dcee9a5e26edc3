"""A Hugging Face decoder whose MLPs are made into DeepSpeed's experts, trained on CPU.

DP is the world size. No token is dropped and no gradient clipped, so every layout follows one loss curve.
"""

from __future__ import annotations

import argparse

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from torch import Tensor, nn
from torch.optim.lr_scheduler import LinearLR

from jobs.fsdp_job import GLOBAL_BATCH, add_model_options, layers_of, load_model, mean_over_ranks, my_batch
from jobs.job import initial, resume, start_distributed


class Routed(nn.Module):
    """Initial values follow each expert's global number, so that they do not depend on --ep."""

    def __init__(self, label: str, mlp: nn.Module, args: argparse.Namespace) -> None:
        super().__init__()
        self.moe = MoE(mlp.hidden_size, mlp, args.experts, args.ep, drop_tokens=False, use_rts=False)
        gate, experts = self.moe.deepspeed_moe.gate.wg, self.moe.deepspeed_moe.experts.deepspeed_experts
        gate.weight.data = initial(label, *gate.weight.shape)
        rank = dist.get_rank() * args.ep // dist.get_world_size() if args.data_first else dist.get_rank() % args.ep
        for number, expert in enumerate(experts, start=rank * len(experts)):
            for name, param in expert.named_parameters():
                param.data = initial(f"{label}.{number}.{name}", *param.shape)

    def forward(self, x: Tensor) -> Tensor:
        return self.moe(x)[0]


def make_optimizer(model: nn.Module, args: argparse.Namespace) -> torch.optim.Optimizer:
    groups = [
        {"name": "decay", "params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"name": "no_decay", "params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    limit = {"max_group_size": args.group_size} if args.group_size else {}
    return torch.optim.AdamW(split_params_into_different_moe_groups_for_optimizer(groups, **limit), lr=3e-3)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser)
    parser.add_argument("--experts", type=int, default=4)
    parser.add_argument("--ep", type=int, default=1)
    parser.add_argument("--zero", type=int, choices=range(3), default=2)
    parser.add_argument("--group-size", type=int, help="the most elements in a group of experts")
    parser.add_argument("--data-first", action="store_true", help="neighbouring ranks hold the same experts")
    parser.add_argument("--round-robin", action="store_true")
    parser.set_defaults(weights_only=False)
    return parser


def train(args: argparse.Namespace) -> dict[int, float]:
    """Returns the loss by step."""
    start_distributed()
    torch.compiler.set_stance("force_eager")  # DeepSpeed compiles its gating functions
    model = load_model(args)
    for name, layer in layers_of(model).items():
        layer.mlp = Routed(name, layer.mlp, args)
    buckets = {"reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    config = {
        "train_batch_size": GLOBAL_BATCH,
        "gradient_clipping": 0.0,
        "use_data_before_expert_parallelism": args.data_first,
        "zero_optimization": {"stage": args.zero, "round_robin_gradients": args.round_robin, **buckets},
    }
    optimizer = make_optimizer(model, args)
    scheduler = LinearLR(optimizer, start_factor=0.3, total_iters=10)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)
    resume(engine, args)
    losses = {}
    for step in range(engine.global_steps, engine.global_steps + args.steps):
        tokens = my_batch(step)
        loss = engine(input_ids=tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        losses[step + 1] = mean_over_ranks(loss)
    if args.save:
        engine.save_checkpoint(args.save)
    return losses
