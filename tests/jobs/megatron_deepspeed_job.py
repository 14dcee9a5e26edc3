"""job.py's GPT under real DeepSpeed, with the groups, schedule and client state of Megatron-DeepSpeed.

The data, the loss and the defaults are those of megatron_job.py, so that either can continue the other's curve.
"""

from argparse import Namespace

import deepspeed
import torch
import torch.nn.functional as F

from jobs import job

BATCH, STEPS, RATE, DECAY = 4, 6, 0.01, 0.1
MEGATRON_FLAGS = f"--weight-decay {DECAY}"
ARGS = {
    "num_layers": job.LAYERS,
    "num_attention_heads": job.HEADS,
    "layernorm_epsilon": 1e-5,
    "openai_gelu": False,
    "optimizer": "adam",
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


def train(args):
    """Returns each step's loss, and saves after the third."""
    job.start_distributed()
    grid = job.Grid(args.tp)
    model = job.Gpt(grid)
    optimizer = make_optimizer(model)
    sizes = {"train_batch_size": BATCH, "train_micro_batch_size_per_gpu": BATCH // grid.dp}
    config = {key: value for key, value in job.make_config(args).items() if key != "scheduler"} | sizes
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=Schedule(optimizer), mpu=grid, config=config
    )
    curve = {}
    for step in range(1, STEPS + 1):
        samples = torch.arange((step - 1) * BATCH, step * BATCH).chunk(grid.dp)[grid.dp_rank][:, None]
        tokens = (samples + torch.arange(job.SEQ + 1) * (samples % 3 + 1)) % job.VOCAB
        loss = F.cross_entropy(engine(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        curve[step] = job.summed(loss, grid.dp_group).item() / grid.dp
        engine.backward(loss)
        engine.step(lr_kwargs={"increment": BATCH})
        if step == 3:
            saved = Namespace(**ARGS, consumed_train_samples=step * BATCH)
            engine.save_checkpoint(
                args.save, client_state={"args": saved, "checkpoint_version": 3.0, "iteration": step}
            )
    return curve
