"""job.py's GPT under real DeepSpeed, with the groups, schedule and client state of Megatron-DeepSpeed.

The data, the loss and the defaults are those of megatron_job.py, so that either can continue the other's curve.
"""

from argparse import Namespace
from functools import partial

import deepspeed
import torch
import torch.nn.functional as F
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from torch import nn

from jobs import job, pipe_job

BATCH, STEPS, RATE, DECAY = 4, 6, 0.01, 0.1
MEGATRON_FLAGS = f"--weight-decay {DECAY} --clip-grad 0"
ARGS = {
    "num_layers": job.LAYERS,
    "num_attention_heads": job.HEADS,
    "layernorm_epsilon": 1e-5,
    "openai_gelu": False,
    "optimizer": "adam",
    "pp_partition_method": "uniform",
}


class Schedule:
    """Falls in a straight line, by samples."""

    def __init__(self, optimizer):
        self.optimizer, self.samples = optimizer, 0
        self.step(0)

    def step(self, increment):
        self.samples += increment
        for group in self.optimizer.param_groups:
            group.update(lr=RATE * (1 - self.samples / (STEPS * BATCH)), weight_decay=DECAY * group["wd_mult"])

    def state_dict(self):
        rate = {"max_lr": RATE, "min_lr": 0.0, "lr_decay_style": "linear", "lr_decay_steps": STEPS * BATCH}
        decay = {"start_wd": DECAY, "end_wd": DECAY, "wd_incr_style": "constant", "wd_incr_steps": STEPS * BATCH}
        tokens = {"lr_warmup_tokens": None, "lr_decay_tokens": None, "num_tokens": self.samples * job.SEQ}
        return rate | decay | tokens | {"lr_warmup_steps": 0, "num_steps": self.samples}


def make_optimizer(model):
    groups = [
        {"name": name, "params": [p for p in model.parameters() if p.dim() == axes], "wd_mult": decay, "lr_mult": 1.0}
        for name, axes, decay in (("wd_no_scale_lr", 2, 1.0), ("no_wd_no_scale_lr", 1, 0.0))
    ]
    return torch.optim.AdamW(groups, betas=(0.8, 0.95), eps=1e-6)


class Block(nn.Module):
    """job.py's, under the fork's name for attention."""

    def __init__(self, index, grid):
        super().__init__()
        for name, module in job.Block(index, grid).named_children():
            self.add_module("self_attention" if name == "attention" else name, module)

    def forward(self, x):
        x = x + self.self_attention(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


def loss_of(logits, labels):
    """The rows that pad the vocabulary count."""
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def pipeline(grid, stages):
    """The fork's list of layers, whose first is a cast."""
    tied = partial(TiedLayerSpec, "embed", pipe_job.Embedding, grid, tied_weight_attr="word_embeddings.weight")
    blocks = [LayerSpec(Block, index, grid) for index in range(job.LAYERS)]
    layers = [lambda x: x, tied(), *blocks, LayerSpec(nn.LayerNorm, job.HIDDEN), tied(forward_fn=pipe_job.head)]
    topology = PipeModelDataParallelTopology(num_pp=stages, num_mp=grid.tp, num_dp=grid.dp)
    return PipelineModule(layers, topology=topology, loss_fn=loss_of, partition_method="uniform")


def train_step(engine, grid, step):
    samples = torch.arange((step - 1) * BATCH, step * BATCH).chunk(grid.dp)[grid.dp_rank][:, None]
    tokens = (samples + torch.arange(job.SEQ + 1) * (samples % 3 + 1)) % job.VOCAB
    inputs, labels = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
    if isinstance(engine.module, PipelineModule):
        return engine.train_batch(iter([(inputs, labels)])).item()
    loss = loss_of(engine(inputs), labels)
    engine.backward(loss)
    engine.step()
    return job.summed(loss, grid.dp_group).item() / grid.dp


def train(args):
    """Returns each step's loss, and saves after the third. With `pp` the model is a pipeline."""
    job.start_distributed()
    stages = getattr(args, "pp", 0)
    grid = pipe_job.PipeGrid(args.tp, stages) if stages else job.Grid(args.tp)
    model = pipeline(grid, stages) if stages else job.Gpt(grid)
    optimizer = make_optimizer(model)
    config = {key: value for key, value in job.make_config(args).items() if key != "scheduler"} | {
        "train_batch_size": BATCH,
        "train_micro_batch_size_per_gpu": BATCH // grid.dp,
        "gradient_clipping": 0,
        "pipeline": {"pipe_partitioned": False, "grad_partitioned": False},
    }
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=Schedule(optimizer), mpu=None if stages else grid, config=config
    )
    curve = {}
    for step in range(1, STEPS + 1):
        curve[step] = train_step(engine, grid, step)
        if step == 3:
            saved = Namespace(**ARGS, consumed_train_samples=step * BATCH, ds_pipeline_enabled=bool(stages))
            engine.save_checkpoint(
                args.save, client_state={"args": saved, "checkpoint_version": 3.0, "iteration": step}
            )
    return curve
