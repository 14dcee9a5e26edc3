"""A tiny tensor-parallel GPT trained by real DeepSpeed on CPU.

    torchrun --nproc-per-node 4 --master-addr 127.0.0.1 job.py --tp 2 --zero 1 --steps 10 --save ckpt

DP is the world size divided by --tp. Initial weights and each step's global batch do not depend
on TP or DP, so every layout follows one loss curve. Rank 0 prints it as JSON.
"""

from __future__ import annotations

import argparse
import json
import zlib
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn

# Odd sizes on purpose: the padded vocabulary is 72, 80, 96 at TP 1, 2, 4, and ZeRO has to pad.
VOCAB, VOCAB_MULTIPLE, HIDDEN, HEADS, LAYERS, SEQ = 67, 8, 36, 4, 3, 16
GLOBAL_BATCH, MICRO_BATCH = 12, 2


class Grid:
    """The `mpu` object DeepSpeed asks for. Global rank = dp_rank * tp + tp_rank."""

    def __init__(self, tp: int) -> None:
        world = dist.get_world_size()
        self.tp, self.dp = tp, world // tp
        self.dp_rank, self.tp_rank = divmod(dist.get_rank(), tp)
        self.tp_group = [dist.new_group(range(d * tp, (d + 1) * tp)) for d in range(self.dp)][self.dp_rank]
        self.dp_group = [dist.new_group(range(t, world, tp)) for t in range(tp)][self.tp_rank]

    def get_model_parallel_rank(self) -> int:
        return self.tp_rank

    def get_model_parallel_world_size(self) -> int:
        return self.tp

    def get_model_parallel_group(self) -> dist.ProcessGroup:
        return self.tp_group

    def get_data_parallel_rank(self) -> int:
        return self.dp_rank

    def get_data_parallel_world_size(self) -> int:
        return self.dp

    def get_data_parallel_group(self) -> dist.ProcessGroup:
        return self.dp_group


def summed(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    total = x.detach().to(torch.float32, copy=True).contiguous()
    dist.all_reduce(total, group=group)
    return total.to(x.dtype)


class FanOut(torch.autograd.Function):
    """A replicated activation enters sharded layers: its gradient is the sum over TP ranks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return summed(grad, ctx.group), None


class FanIn(torch.autograd.Function):
    """Partial results of the TP ranks are added into a replicated activation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        return summed(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def seeded(label: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(label.encode()))


def initial(label: str, *shape: int) -> Tensor:
    return 0.05 * torch.randn(shape, generator=seeded(label))


def shard(full: Tensor, dim: int, grid: Grid) -> nn.Parameter:
    param = nn.Parameter(full.chunk(grid.tp, dim)[grid.tp_rank].clone(memory_format=torch.contiguous_format))
    param.tensor_model_parallel = True  # DeepSpeed counts other parameters once in the gradient norm
    return param


class ColumnLinear(nn.Module):
    def __init__(self, label: str, inputs: int, outputs: int, grid: Grid) -> None:
        super().__init__()
        self.grid = grid
        self.weight = shard(initial(label, outputs, inputs), 0, grid)
        self.bias = shard(torch.zeros(outputs), 0, grid)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(FanOut.apply(x, self.grid.tp_group), self.weight, self.bias)


class RowLinear(nn.Module):
    def __init__(self, label: str, inputs: int, outputs: int, grid: Grid) -> None:
        super().__init__()
        self.grid = grid
        self.weight = shard(initial(label, outputs, inputs), 1, grid)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return FanIn.apply(F.linear(x, self.weight), self.grid.tp_group) + self.bias


class WordEmbeddings(nn.Module):
    """Vocabulary-parallel table. Maps token ids to vectors, and vectors to logits (tied head)."""

    def __init__(self, grid: Grid) -> None:
        super().__init__()
        self.grid = grid
        self.padded = VOCAB + -VOCAB % (VOCAB_MULTIPLE * grid.tp)
        self.weight = shard(F.pad(initial("words", VOCAB, HIDDEN), (0, 0, 0, self.padded - VOCAB)), 0, grid)

    def forward(self, x: Tensor) -> Tensor:
        rows, group = self.padded // self.grid.tp, self.grid.tp_group
        margins = (self.grid.tp_rank * rows, self.padded - (self.grid.tp_rank + 1) * rows)
        if x.is_floating_point():
            return FanIn.apply(F.pad(F.linear(FanOut.apply(x, group), self.weight), margins), group)
        return FanIn.apply(F.embedding(x, F.pad(self.weight, (0, 0, *margins))), group)


class Attention(nn.Module):
    """Rows of query_key_value are ordered [head][q, k, v][head_dim] (Megatron checkpoint version 2+)."""

    def __init__(self, label: str, grid: Grid) -> None:
        super().__init__()
        self.query_key_value = ColumnLinear(f"{label}.qkv", HIDDEN, 3 * HIDDEN, grid)
        self.dense = RowLinear(f"{label}.dense", HIDDEN, HIDDEN, grid)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.query_key_value(x).unflatten(-1, (-1, 3, HIDDEN // HEADS)).permute(3, 0, 2, 1, 4).float()
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.dense(mixed.transpose(1, 2).flatten(2).to(x.dtype))


class Mlp(nn.Module):
    def __init__(self, label: str, grid: Grid) -> None:
        super().__init__()
        self.dense_h_to_4h = ColumnLinear(f"{label}.up", HIDDEN, 4 * HIDDEN, grid)
        self.dense_4h_to_h = RowLinear(f"{label}.down", 4 * HIDDEN, HIDDEN, grid)

    def forward(self, x: Tensor) -> Tensor:
        return self.dense_4h_to_h(F.gelu(self.dense_h_to_4h(x)))


class Block(nn.Module):
    def __init__(self, index: int, grid: Grid) -> None:
        super().__init__()
        self.input_layernorm = nn.LayerNorm(HIDDEN)
        self.attention = Attention(f"block{index}", grid)
        self.post_attention_layernorm = nn.LayerNorm(HIDDEN)
        self.mlp = Mlp(f"block{index}", grid)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class Transformer(nn.Module):
    def __init__(self, grid: Grid) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(Block(i, grid) for i in range(LAYERS)))
        self.final_layernorm = nn.LayerNorm(HIDDEN)

    def forward(self, x: Tensor) -> Tensor:
        return self.final_layernorm(self.layers(x))


class Gpt(nn.Module):
    def __init__(self, grid: Grid) -> None:
        super().__init__()
        self.word_embeddings = WordEmbeddings(grid)
        self.position_embeddings = nn.Embedding.from_pretrained(initial("positions", SEQ, HIDDEN), freeze=False)
        self.transformer = Transformer(grid)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.word_embeddings(tokens) + self.position_embeddings(torch.arange(SEQ))
        return self.word_embeddings(self.transformer(x))


def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
    """Padding rows are left out of the softmax; with them the loss would depend on TP."""
    return F.cross_entropy(logits[..., :VOCAB].float().flatten(0, 1), labels.flatten())


def micro_batches(step: int, grid: Grid) -> list[tuple[Tensor, Tensor]]:
    """This rank's share of the step's batch: arithmetic progressions modulo the vocabulary."""
    rng = seeded(f"step{step}")
    start = torch.randint(VOCAB, (GLOBAL_BATCH, 1), generator=rng)
    stride = torch.randint(1, 4, (GLOBAL_BATCH, 1), generator=rng)
    text = (start + stride * torch.arange(SEQ + 1)) % VOCAB
    mine = text.chunk(grid.dp)[grid.dp_rank]
    return [(rows[:, :-1].contiguous(), rows[:, 1:].contiguous()) for rows in mine.split(MICRO_BATCH)]


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    params = [p for p in model.parameters() if p.requires_grad]
    decay = {"params": [p for p in params if p.dim() > 1], "weight_decay": 0.1}
    no_decay = {"params": [p for p in params if p.dim() == 1], "weight_decay": 0.0}
    return torch.optim.AdamW([decay, no_decay], lr=3e-3, betas=(0.9, 0.95))


def make_config(args: argparse.Namespace) -> dict[str, Any]:
    warmup = {"warmup_min_lr": 1e-3, "warmup_max_lr": 3e-3, "warmup_num_steps": 15, "warmup_type": "linear"}
    return {
        "train_batch_size": GLOBAL_BATCH,
        "train_micro_batch_size_per_gpu": MICRO_BATCH,
        "gradient_clipping": 1.0,
        "steps_per_print": 10**9,
        "scheduler": {"type": "WarmupLR", "params": warmup},
        "bf16": {"enabled": args.dtype == "bf16"},
        "fp16": {"enabled": args.dtype == "fp16", "initial_scale_power": 8},
        "zero_optimization": {"stage": args.zero, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5},
        **args.config,
    }


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--zero", type=int, choices=range(4), default=0)
    parser.add_argument("--dtype", choices=("fp32", "bf16", "fp16"), default="fp32")
    parser.add_argument("--load", metavar="DIR")
    parser.add_argument("--save", metavar="DIR", help="save after the last step")
    parser.add_argument("--save-after", type=int, metavar="N", help="save after N steps instead, and go on")
    parser.add_argument("--steps", type=int, default=10, help="steps to run in this launch")
    parser.add_argument("--weights-only", action="store_true", help="resume with a fresh optimizer")
    parser.add_argument("--fused", action="store_true", help="keep fp16 master weights in flat groups")
    parser.add_argument("--freeze", metavar="TEXT", help="freeze parameters whose name contains TEXT")
    parser.add_argument("--config", type=json.loads, default={}, help="JSON replacing top-level config keys")
    return parser


def start_distributed() -> None:
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # plain gloo, nothing to compile
    get_accelerator().is_fp16_supported = lambda: True  # torch emulates fp16 on any CPU
    deepspeed.init_distributed("gloo")


def resume(engine: deepspeed.DeepSpeedEngine, args: argparse.Namespace) -> None:
    if args.load:
        path, _ = engine.load_checkpoint(args.load, load_optimizer_states=not args.weights_only)
        if path is None:
            raise SystemExit(f"no checkpoint in {args.load}")


def train(args: argparse.Namespace) -> list[float]:
    """Runs one rank of the job, and returns each step's loss."""
    start_distributed()
    grid = Grid(args.tp)
    model = Gpt(grid)
    for name, param in model.named_parameters():
        param.requires_grad = not (args.freeze and args.freeze in name)
    if args.fused:  # FusedAdam needs a GPU, but its wrapper takes any optimizer
        deepspeed.runtime.engine.FusedAdam = torch.optim.AdamW
    engine, *_ = deepspeed.initialize(model=model, optimizer=make_optimizer(model), mpu=grid, config=make_config(args))
    resume(engine, args)
    curve = []
    for step in range(engine.global_steps, engine.global_steps + args.steps):
        if len(curve) == args.save_after:
            engine.save_checkpoint(args.save)
        losses = []
        for tokens, labels in micro_batches(step, grid):
            loss = loss_of(engine(tokens), labels)
            losses.append(loss.detach().clone())
            engine.backward(loss)
            engine.step()
        curve.append(summed(torch.stack(losses).mean(), grid.dp_group).item() / grid.dp)
    if args.save and args.save_after in (None, args.steps):
        engine.save_checkpoint(args.save)
    return curve


def main() -> None:
    curve = train(make_parser().parse_args())
    if dist.get_rank() == 0:
        print(json.dumps(curve))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
