"""Tiny source trees for the `view` target: the options to read each with, and a function that saves it."""

import json
from argparse import Namespace

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from convert import tiny as hf
from layout.megatron_models import TAG, Job, Megatron
from layout.pipeline_models import Pipe
from optimizer.made_up import Training, save
from serving import tiny as served
from support.models import Gpt, noise, shard_name
from support.ranks import run_ranks


def tiny(**how):
    return Gpt(layers=1, hidden=4, heads=2, vocab=6, positions=2, **how)


TRAINING = Training(tiny())
MEGATRON = Megatron(layers=2, hidden=4, heads=2, groups=2, inner=4, vocab=6, biased=False, experts=2)
LLAMA = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 6}


def save_described(folder):
    """With one descriptor beside the shards, and one above them."""
    tiny(version=2).save(folder / "tag", 2)
    for name, prefix in ("tag/beside.json", ""), ("above.json", "tag/"):
        shards = [prefix + shard_name(rank) for rank in range(2)]
        (folder / name).write_text(json.dumps({"type": "Megatron", "version": 2.0, "checkpoints": shards}))


def save_torch_dist(folder):
    """Megatron Core stacks the layers on a leading axis, and keeps what is not a tensor in common.pt."""
    shapes = {
        "embedding.word_embeddings.weight": (8, 4),
        "decoder.layers.self_attention.linear_qkv.weight": (2, 12, 4),
        "decoder.layers.self_attention.linear_proj.weight": (2, 4, 4),
        "decoder.layers.mlp.linear_fc1.weight": (2, 4, 4),
        "decoder.layers.mlp.linear_fc2.weight": (2, 4, 4),
        "decoder.final_layernorm.weight": (4,),
    }

    def save_half(_rank):
        mesh = init_device_mesh("cpu", (2,))
        state = {name: distribute_tensor(noise(name, *shape), mesh, [Shard(0)]) for name, shape in shapes.items()}
        dcp.save(state, checkpoint_id=folder / TAG)

    run_ranks(2, save_half)
    args = Namespace(num_layers=2, hidden_size=4, ffn_hidden_size=4, num_attention_heads=2, swiglu=False)
    torch.save({"args": args, "checkpoint_version": 3.0, "iteration": 100}, folder / TAG / "common.pt")
    (folder / TAG / "metadata.json").write_text('{"sharded_backend": "torch_dist", "sharded_backend_version": 1}')
    (folder / "latest_checkpointed_iteration.txt").write_text("100")


def save_served(folder, tokenizer):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "tie_word_embeddings": True}
    served.build("llama", **sizes).bfloat16().save_pretrained(folder)
    tokenizer(folder)


def save_block_fp8(folder):
    weights = hf.tiny("llama", **LLAMA).state_dict()
    for name in [name for name in weights if "proj" in name]:
        weights |= {name: weights[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(2, 2)}
    save_file(weights, folder / "model.safetensors")
    block = {"quant_method": "fp8", "weight_block_size": [3, 3]}
    (folder / "config.json").write_text(json.dumps(LLAMA | {"model_type": "llama", "quantization_config": block}))


SOURCES = [
    ("mp=2,dtype=bf16", lambda folder: tiny(head="tied").save_tag(folder, 1)),
    ("mp=1,quant=int8,groups=2", lambda folder: tiny(version=2).save(folder, 2)),
    ("mp=1,replicas=mean,vocab=6,vocab_multiple=4", lambda folder: tiny(vocab_multiple=4).save(folder, 2)),
    ("mp=2,quant=row4", lambda folder: tiny().save(folder, 1, _use_new_zipfile_serialization=False)),
    ("mp=2", lambda folder: save(folder, TRAINING.files(TRAINING.plain, 1))),
    ("mp=2,dp=1", lambda folder: save(folder, TRAINING.zero_files(1, 2, stage=2))),
    ("mp=1,dp=2", lambda folder: save(folder, TRAINING.zero_files(1, 1, stage=3))),
    ("mp=2,pp=1,ep=2", lambda folder: MEGATRON.save(folder, Job(pp=2))),
    ("mp=2,vocab=50", lambda folder: Pipe("gpt-neox", blocks=1).save(folder, 1, 1)),
    ("mp=1", save_described),
    ("mp=2,as=megatron,vocab_multiple=4", lambda folder: hf.saved(hf.tiny("llama", **LLAMA), folder)),
    ("mp=2,pp=2", save_torch_dist),
    ("quant=q4_k_m", lambda folder: save_served(folder, served.byte_pairs)),
    ("as=gguf", lambda folder: save_served(folder, served.pieces)),
    ("quant=w4a16", lambda folder: served.build("llama", hidden_size=32, intermediate_size=32).save_pretrained(folder)),
    ("quant=fp8,dtype=fp16", save_block_fp8),
]
