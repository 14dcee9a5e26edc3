"""Any Hugging Face model fine-tuned by transformers' Trainer on CPU, under DeepSpeed or FSDP2.

The run's folder gets checkpoint-N, and --load takes such a folder. Each step's global batch does not depend
on the number of ranks, so every layout follows one loss curve.
"""

from __future__ import annotations

import argparse
import json
import os
import tempfile
from typing import Any

import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType, PartialState
from transformers import Trainer

from jobs.fsdp_job import GLOBAL_BATCH, add_model_options, load_model, sample, save_whole
from jobs.job import start_distributed

MICRO_BATCH = 2
HORIZON = 12  # the schedule's length, whichever step a launch stops at


class Samples(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return HORIZON * GLOBAL_BATCH

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {"input_ids": sample(index), "labels": sample(index)}


class Launch(transformers.TrainerCallback):
    """Records each loss, and stops after --steps."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.left, self.saves = options.steps, bool(options.save)
        self.losses: dict[int, float] = {}

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.left -= 1
        control.should_training_stop = not self.left
        control.should_save = self.saves and not self.left

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:
            self.losses[state.global_step] = logs["loss"]


def deepspeed_config(args: argparse.Namespace) -> dict[str, Any]:
    automatic = (
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    )
    buckets = {"reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    tensor_parallel = {"autotp_size": args.tp, **args.autotp}
    return {
        **dict.fromkeys(automatic, "auto"),
        "bf16": {"enabled": "auto"},
        "zero_optimization": {"stage": args.zero, **buckets},
        **({"tensor_parallel": tensor_parallel} if args.tp > 1 else {}),
    }


def training_arguments(args: argparse.Namespace, output: str) -> transformers.TrainingArguments:
    fsdp = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": args.fsdp}}
    return transformers.TrainingArguments(
        output_dir=output,
        max_steps=HORIZON,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=GLOBAL_BATCH // MICRO_BATCH // (dist.get_world_size() // args.tp),
        train_sampling_strategy="sequential",
        optim="adamw_torch",
        learning_rate=3e-3,
        weight_decay=0.1,
        bf16=args.dtype == "bf16",
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        dataloader_pin_memory=False,
        **(fsdp if args.fsdp else {"deepspeed": deepspeed_config(args)}),
    )


def allow_cpu(args: argparse.Namespace) -> None:
    """accelerate offers DeepSpeed and FSDP only on accelerators, though both run on gloo."""
    kind = DistributedType.MULTI_GPU if args.fsdp else DistributedType.MULTI_CPU
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    PartialState._prepare_backend = lambda *_: ("gloo", kind)
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True


def save_gathered(engine: Any, args: argparse.Namespace) -> None:
    is_cut = args.zero == 3 or args.tp > 1
    state = engine._consolidated_16bit_state_dict() if is_cut else engine.module.state_dict()
    if dist.get_rank() == 0:
        torch.save(state, args.whole)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser)
    parser.add_argument("--zero", type=int, choices=range(4), default=2)
    parser.add_argument("--tp", type=int, default=1, help="DeepSpeed's AutoTP size")
    parser.add_argument("--autotp", type=json.loads, default={}, metavar="JSON", help="its further settings")
    parser.add_argument("--fsdp", choices=("SHARDED_STATE_DICT", "FULL_STATE_DICT"), help="FSDP2 in place of DeepSpeed")
    parser.add_argument("--dtype", choices=("fp32", "bf16"), default="fp32")
    return parser


def train(args: argparse.Namespace) -> dict[int, float]:
    """Returns the loss by step."""
    start_distributed()
    launch = Launch(args)
    allow_cpu(args)
    with tempfile.TemporaryDirectory() as unused:
        arguments = training_arguments(args, args.save or unused)  # first, so that ZeRO-3 cuts the model as it loads
        trainer = Trainer(load_model(args), arguments, train_dataset=Samples(), callbacks=[launch])
        trainer.train(resume_from_checkpoint=args.load)
    if args.whole and args.fsdp:
        save_whole(trainer.model, args.whole)
    elif args.whole:
        save_gathered(trainer.deepspeed, args)
    return launch.losses
