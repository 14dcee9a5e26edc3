"""The model of job.py as a DeepSpeed PipelineModule with tied embeddings.

    PYTHONPATH=tests torchrun --nproc-per-node 4 -m jobs.pipe_job --tp 2 --pp 2 --zero 1 --save ckpt

DP is the world size divided by --tp and --pp. Rank 0 prints the loss curve as JSON.
"""

from __future__ import annotations

import argparse
import json

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from torch import Tensor, nn

from jobs import job


class PipeGrid(job.Grid):
    """Global rank = (stage * dp + dp_rank) * tp + tp_rank. DeepSpeed builds its own mpu here."""

    def __init__(self, tp: int, pp: int) -> None:
        world, rank = dist.get_world_size(), dist.get_rank()
        self.tp, self.dp = tp, world // (tp * pp)
        self.tp_rank, self.dp_rank = rank % tp, rank // tp % self.dp
        self.tp_group = [dist.new_group(range(r, r + tp)) for r in range(0, world, tp)][rank // tp]


class Embedding(nn.Module):
    def __init__(self, grid: job.Grid) -> None:
        super().__init__()
        self.word_embeddings = job.WordEmbeddings(grid)
        positions = job.initial("positions", job.SEQ, job.HIDDEN)
        self.position_embeddings = nn.Embedding.from_pretrained(positions, freeze=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.word_embeddings(tokens) + self.position_embeddings(torch.arange(job.SEQ))


def head(embedding: Embedding, x: Tensor) -> Tensor:
    return embedding.word_embeddings(x)


def train(args: argparse.Namespace) -> list[float]:
    """Runs one rank of the job, and returns each step's loss."""
    job.start_distributed()
    grid = PipeGrid(args.tp, args.pp)
    tied = "word_embeddings.weight"
    layers = [
        TiedLayerSpec("embed", Embedding, grid, tied_weight_attr=tied),
        *(LayerSpec(job.Block, i, grid) for i in range(job.LAYERS)),
        LayerSpec(nn.LayerNorm, job.HIDDEN),
        TiedLayerSpec("embed", Embedding, grid, tied_weight_attr=tied, forward_fn=head),
    ]
    topology = PipeModelDataParallelTopology(num_pp=args.pp, num_mp=grid.tp, num_dp=grid.dp)
    model = PipelineModule(layers, topology=topology, loss_fn=job.loss_of, partition_method="uniform")
    config = job.make_config(args) | {"pipeline": {"pipe_partitioned": False, "grad_partitioned": False}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=job.make_optimizer(model), config=config)
    job.resume(engine, args)
    curve = []
    for step in range(engine.global_steps, engine.global_steps + args.steps):
        curve.append(engine.train_batch(iter(job.micro_batches(step, grid))).item())
        if args.save and len(curve) == (args.save_after or args.steps):
            engine.save_checkpoint(args.save)
    return curve


def main() -> None:
    parser = job.make_parser()
    parser.add_argument("--pp", type=int, default=2)
    curve = train(parser.parse_args())
    if dist.get_rank() == 0:
        print(json.dumps(curve))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
