"""Any Hugging Face model trained by FSDP on CPU, saved in one file a rank as verl does it.

The run's folder gets a tracker and global_step_N/actor, and --load takes the run's folder. With --dcp it gets a
torch.distributed.checkpoint instead. Each step's global batch does not depend on the number of ranks, so every
layout follows one loss curve.
"""

from __future__ import annotations

import argparse
import json
import random
import re
from pathlib import Path

import numpy
import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.optim.lr_scheduler import LinearLR

GLOBAL_BATCH, SEQ, TOKENS = 12, 12, 60
TRACKER = "latest_checkpointed_iteration.txt"


def sample(index: int) -> Tensor:
    """An arithmetic progression of token ids, clear of the special ones below 4."""
    return 4 + (index * 7 + (1 + index % 3) * torch.arange(SEQ)) % (TOKENS - 4)


def my_batch(step: int) -> Tensor:
    indices = torch.arange(step * GLOBAL_BATCH, (step + 1) * GLOBAL_BATCH)
    return torch.stack([sample(index) for index in indices.chunk(dist.get_world_size())[dist.get_rank()]])


def mean_over_ranks(loss: Tensor) -> float:
    total = loss.detach().clone()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="DIR", required=True, help="a Hugging Face folder to start from")
    parser.add_argument("--freeze", metavar="REGEX", help="freeze the parameters whose names it is found in")
    parser.add_argument("--lora", type=json.loads, metavar="JSON", help="train an adapter with this LoraConfig")
    parser.add_argument("--wrap", action="store_true", help="compile each layer, and checkpoint its activations")
    parser.add_argument("--load", metavar="DIR")
    parser.add_argument("--save", metavar="DIR", help="save after the last step")
    parser.add_argument("--whole", metavar="FILE", help="also write the weights as the framework gathers them")
    parser.add_argument("--steps", type=int, default=3, help="steps to run in this launch")


def layers_of(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if type(module).__name__ in model._no_split_modules}


def load_model(args: argparse.Namespace) -> nn.Module:
    architecture = transformers.AutoConfig.from_pretrained(args.model).architectures[0]
    model = getattr(transformers, architecture).from_pretrained(args.model).train()
    for name, param in model.named_parameters():
        param.requires_grad = not (args.freeze and re.search(args.freeze, name))
    if args.wrap:
        torch.compiler.set_stance("force_eager")  # the wrappers and their names, without the wait
        model.config.use_cache = False
        for name, layer in layers_of(model).items():
            model.set_submodule(name, torch.compile(checkpoint_wrapper(layer)))
    if args.lora:
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(**args.lora))
    return model


def save_whole(model: nn.Module, path: str) -> None:
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    if dist.get_rank() == 0:
        torch.save(state, path)


def shard(model: nn.Module, args: argparse.Namespace) -> nn.Module:
    world = dist.get_world_size()
    sizes = {"ddp": args.replicas, "fsdp": world // args.replicas} if args.replicas > 1 else {"fsdp": world}
    mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    layers = list(layers_of(model).values())
    if args.version == 1:
        policy = ModuleWrapPolicy({type(layer) for layer in layers})
        model = FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=torch.device("cpu"), device_mesh=mesh
        )
        FullyShardedDataParallel.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
        return model
    for layer in reversed(layers):
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def rank_file(folder: Path, kind: str) -> Path:
    return folder / f"{kind}_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"


def save_ranks(run: Path, step: int, model: nn.Module, scheduler: LinearLR) -> None:
    actor = run / f"global_step_{step}/actor"
    actor.mkdir(parents=True, exist_ok=True)
    rng = {"cpu": torch.get_rng_state(), "numpy": numpy.random.get_state(), "random": random.getstate()}
    torch.save(model.state_dict(), rank_file(actor, "model"))
    torch.save(scheduler.optimizer.state_dict(), rank_file(actor, "optim"))
    torch.save({"lr_scheduler": scheduler.state_dict(), "rng": rng}, rank_file(actor, "extra_state"))
    if dist.get_rank() == 0:
        model.config.save_pretrained(actor / "huggingface")
        version = 1 if isinstance(model, FullyShardedDataParallel) else 2
        sizes = {"FSDP_version": version, "world_size": dist.get_world_size()}
        (actor / "fsdp_config.json").write_text(json.dumps(sizes, indent=4))
        torch.save({"samples_yielded": step * GLOBAL_BATCH}, actor.parent / "data.pt")
        (run / TRACKER).write_text(str(step))


def load_ranks(run: Path, model: nn.Module, scheduler: LinearLR) -> None:
    actor = run / f"global_step_{int((run / TRACKER).read_text())}/actor"
    weights, moments, extra = (
        torch.load(rank_file(actor, kind), weights_only=False) for kind in ("model", "optim", "extra_state")
    )
    model.load_state_dict(weights)
    scheduler.optimizer.load_state_dict(moments)
    scheduler.load_state_dict(extra["lr_scheduler"])
    torch.set_rng_state(extra["rng"]["cpu"])
    numpy.random.set_state(extra["rng"]["numpy"])
    random.setstate(extra["rng"]["random"])


def train_step(step: int, model: nn.Module, scheduler: LinearLR) -> float:
    tokens = my_batch(step)
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    scheduler.optimizer.step()
    scheduler.optimizer.zero_grad()
    scheduler.step()
    return mean_over_ranks(loss)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser)
    parser.add_argument("--version", type=int, choices=(1, 2), default=2, help="of FSDP")
    parser.add_argument("--replicas", type=int, default=1, help="hybrid sharding: this many copies of every shard")
    parser.add_argument("--dcp", action="store_true", help="save with torch.distributed.checkpoint")
    return parser


def train(args: argparse.Namespace) -> dict[int, float]:
    """Returns the loss by step."""
    model = shard(load_model(args), args)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.1)
    scheduler = LinearLR(optimizer, start_factor=0.3, total_iters=10)
    if args.load:
        load_ranks(Path(args.load), model, scheduler)
    steps = range(scheduler.last_epoch, scheduler.last_epoch + args.steps)
    losses = {step + 1: train_step(step, model, scheduler) for step in steps}
    if args.save and args.dcp:
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"app": {"model": weights, "optim": moments}}, checkpoint_id=args.save)
    elif args.save:
        save_ranks(Path(args.save), scheduler.last_epoch, model, scheduler)
    if args.whole:
        save_whole(model, args.whole)
    return losses
