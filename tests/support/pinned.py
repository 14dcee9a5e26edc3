"""Sources of the layouts that allow too few views for support/sources.py, with the same bytes on every processor.

Each function writes into an empty folder, and returns another path if that is the source.
"""

import random
from unittest import mock

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import LinearLR

from convert.tiny import randomize
from jobs import fsdp_job, moe_job, trainer_job
from layout.megatron_models import Job
from layout.test_distributed_megatron import Run
from optimizer import made_up
from pretraining import models as pretraining
from pretraining.test_torchtitan import titan_tensors
from serving import tiny
from serving.reference import compress, encode_all, preset, save_like
from serving.test_sources import block_source, compressed_config
from support import finetune
from support.models import noise, shard_name
from support.ranks import run_ranks
from support.sources import SOURCES, exact_noise, replace_trained_values
from support.trees import load, tensors_in
from trainers.test_lora import SCALES, UNTIED, adapt
from trainers.test_whole_files import prefixed


def save(write, folder):
    """Returns the path to mount."""
    with mock.patch("torch.randn", exact_noise):
        return write(folder) or folder


def published(folder, kind, **changes):
    randomize(finetune.build(kind, **changes)).save_pretrained(folder)
    return folder


# ---- Fine-tuning ----


def save_without_hashes(state, path, write=torch.save):
    """A DTensor's mesh and spec pickle their cached hashes, which follow PYTHONHASHSEED."""
    for _, tensor in tensors_in(state):
        if isinstance(tensor, DTensor):
            tensor._spec._hash = tensor._spec.mesh._hash = None
    write(state, path)


def fsdp_ranks(folder):
    args = fsdp_job.make_parser().parse_args(["--model", str(published(folder / "base", "qwen3_moe"))])

    def save_rank(rank):
        model = fsdp_job.shard(fsdp_job.load_model(args), args)
        optimizer = torch.optim.AdamW(model.parameters())
        for name, param in model.named_parameters():
            optimizer.state[param]["step"] = torch.tensor(3.0)
            for slot in made_up.MOMENTS:
                optimizer.state[param][slot] = moment = torch.zeros_like(param)
                moment.to_local().copy_(noise(f"{slot} {name} {rank}", *moment.to_local().shape))
        for seed in torch.manual_seed, np.random.seed, random.seed:
            seed(rank)
        with mock.patch("torch.save", save_without_hashes):
            fsdp_job.save_ranks(folder / "run", 3, model, LinearLR(optimizer))

    run_ranks(2, save_rank)
    return folder / "run"


def adapter(folder, **settings):
    adapt(folder / "adapter", published(folder / "base", "qwen3", **UNTIED), **settings)
    (folder / "adapter/README.md").unlink()  # it holds the base's path, and a view passes it through
    path = folder / "adapter/adapter_model.safetensors"
    save_file({name: noise(name, *tensor.shape) for name, tensor in load_file(path).items()}, path, {"format": "pt"})
    return folder / "adapter"


def lora(folder):
    return adapter(folder, modules_to_save=["lm_head"], **SCALES)


def dora(folder):
    return adapter(folder, target_modules=["embed_tokens", "down_proj", "q_proj"], use_dora=True)


def one_file(folder):
    model = randomize(finetune.build("qwen3"))
    model.config.save_pretrained(folder)
    torch.save({"model": prefixed("module._orig_mod.", model), "step": 3}, folder / "last.pt")
    return folder / "last.pt"


def replace_by_parameter(tag):
    """As replace_trained_values, but a parameter that both ranks hold whole stays equal inside their flat groups."""
    first, second = (load(tag / shard_name(rank))["module"] for rank in range(2))
    copied = {name for name in first if torch.equal(first[name], second[name])}

    def fill(tensor, slot, name, rank):
        tensor.detach().copy_(noise(f"{slot} {name} {0 if name in copied else rank}", *tensor.shape))

    for rank in range(2):
        paths = tag / shard_name(rank), tag / f"zero_pp_rank_0_mp_rank_{rank:02d}_optim_states.pt"
        model, optimizer = map(load, paths)
        for name, weight in model["module"].items():
            fill(weight, "weight", name, rank)
        zero = optimizer["optimizer_state_dict"]
        for group, places in enumerate(zero["param_slice_mappings"]):
            flats = {slot: zero["base_optimizer_state"]["state"][group][slot] for slot in made_up.MOMENTS}
            flats["master"] = zero["single_partition_of_fp32_groups"][group]
            for slot, flat in flats.items():
                for name, place in places.items():
                    fill(flat.narrow(0, place.start, place.numel), slot, name, rank)
        for state, path in zip((model, optimizer), paths):
            torch.save(state, path)


def autotp(folder):
    base = published(folder / "base", "qwen3", num_key_value_heads=4, **UNTIED)
    finetune.train(trainer_job, 2, model=base, tp=2, zero=1, steps=1, save=folder / "run")
    checkpoint = folder / "run/checkpoint-1"
    # These hold paths, losses, random state and a second copy of the trained weights.
    for pattern in "training_args.bin", "trainer_state.json", "rng_state*", "*.safetensors":
        for path in checkpoint.glob(pattern):
            path.unlink()
    replace_by_parameter(checkpoint / "global_step1")
    return checkpoint


def deepspeed_experts(folder):
    finetune.train(moe_job, 2, model=published(folder / "base", "qwen3"), ep=2, steps=1, save=folder / "run")
    replace_trained_values(folder / "run")
    return folder / "run"


def zero_2(folder):
    made_up.save(folder, made_up.Training().zero_files(2, 3))


# ---- Pretraining ----


def deepseek_v3(folder):
    return SOURCES["hf_deepseek_v3"].save(folder)


def torchtitan(folder):
    randomize(pretraining.build("deepseek_v3")).save_pretrained(folder / "base")
    state = titan_tensors(folder / "base", 4) | {"train_state": {"step": 10}}
    dcp.save(state, checkpoint_id=folder / "run/step-10", no_dist=True)
    return folder / "run"


def buckets_of(weights):
    """A rank's state as the distributed optimizer files it: two buckets, with the parameters in reverse order."""
    prefix = f"optimizer.distributed.dp_group_idx_{parallel_state.get_tensor_model_parallel_rank()}"
    groups = [{"lr": 0.1, "wd_mult": 1.0, "lr_mult": 1.0, "step": 100}]
    state = {
        "optimizer": ShardedObject(f"{prefix}.optimizer", {"param_groups": groups}, (1,), (0,)),
        "param_state_sharding_type": ShardedObject(f"{prefix}.param_state_sharding_type", "dp_reshardable", (1,), (0,)),
    }
    for number, members in enumerate([weights[:9:-1], weights[9::-1]]):
        masters = torch.empty(0)
        for weight in members:
            masters = torch.cat([masters, torch.zeros(-len(masters) % 64), weight.flatten()])
        for slot in "param", *made_up.MOMENTS:
            key = f"{prefix}.gbuf_idx_0.dtype_(torch.float32, torch.float32).bucket_idx_{number}.{slot}"
            state[key] = ShardedTensor.from_rank_offsets(key, masters if slot == "param" else noise(key, len(masters)))
    return state


def torch_dist_buckets(folder):
    """Megatron-LM's trainer takes long to start, and records paths and times."""
    write = dist_checkpointing.save

    def write_with_buckets(state, path):
        weights = [entry.data for entry in state["model"].values() if isinstance(entry.data, torch.Tensor)]
        write(state | {"optimizer": buckets_of(weights)}, path)

    with mock.patch.object(dist_checkpointing, "save", write_with_buckets):
        Run(gated=True, args={"use_distributed_optimizer": True}).save(folder, Job(mp=2))


# ---- Serving ----


def for_servers(folder, kind="qwen3_moe", settings=tiny.EXPERTS):
    model = tiny.build(kind, **settings)
    torch.manual_seed(0)
    model.load_state_dict({name: exact_noise(weight.shape) for name, weight in model.state_dict().items()})
    model.bfloat16().save_pretrained(folder)
    tiny.byte_pairs(folder)
    return folder


def llama(folder):
    return for_servers(folder, "llama", {})


def block_fp8(folder):
    return block_source(llama(folder / "base"), folder / "source")[0]


def compressed(folder, quant, layout):
    base, scheme = llama(folder / "base"), preset(quant)
    stored, _ = encode_all(tiny.tensors(base), lambda weight: compress(weight, scheme.weights))
    return save_like(base, folder / "source", stored, quantization_config=compressed_config(scheme, layout))


def compressed_fp8(folder):
    return compressed(folder, "fp8", "float-quantized")


def compressed_int4(folder):
    return compressed(folder, "w4a16", "pack-quantized")


def mxfp4(folder):
    sizes = {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 64, "intermediate_size": 96}
    base = for_servers(folder / "base", "gpt_oss", sizes)
    stored = tiny.tensors(base)
    torch.manual_seed(0)
    for name in sorted(name for name in stored if name.endswith(("experts.gate_up_proj", "experts.down_proj"))):
        experts, columns, rows = stored.pop(name).shape
        stored[f"{name}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.randint(115, 125, (experts, rows, columns // 32), dtype=torch.uint8)
    return save_like(base, folder / "source", stored, quantization_config={"quant_method": "mxfp4"})
