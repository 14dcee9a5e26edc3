"""Checkpoints that are nearly all metadata: many tensors, many chunks, many tags."""

import io
import os
import pickle
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median

import torch
from torch.distributed.checkpoint import filesystem, metadata

from benchmarks.measure import MIB, collect, process_counter, size_of, timed
from benchmarks.report import Figure, Row
from benchmarks.workspace import Workspace, save
from support.models import Gpt

HIDDEN = 8
KERNEL_REMEMBERS = 2  # seconds, after which it asks the daemon again


def save_experts(root: Path, experts: int, layers: int = 60, ep: int = 8, mp: int = 1) -> None:
    """Megatron Core's files, with four tensors an expert."""
    common = {
        "input_layernorm.weight": [HIDDEN],
        "self_attention.linear_proj.weight": [HIDDEN, HIDDEN // mp],
        "self_attention.linear_qkv.weight": [3 * HIDDEN // mp, HIDDEN],
        "pre_mlp_layernorm.weight": [HIDDEN],
        "mlp.router.weight": [experts, HIDDEN],
    }
    inner = 4 // mp
    expert = {"fc1.weight": [inner, HIDDEN], "fc1.bias": [inner], "fc2.weight": [HIDDEN, inner], "fc2.bias": [HIDDEN]}
    layer = common | {
        f"mlp.experts.local_experts.{number}.linear_{name}": shape
        for number in range(experts // ep)
        for name, shape in expert.items()
    }
    shapes = {"embedding.word_embeddings.weight": [32 // mp, HIDDEN]}
    shapes |= {f"decoder.layers.{number}.{name}": shape for number in range(layers) for name, shape in layer.items()}
    shapes |= {"decoder.final_layernorm.weight": [HIDDEN]}
    args = Namespace(num_layers=layers, num_attention_heads=4, num_experts=experts, expert_model_parallel_size=ep)
    vars(args).update(vocab_size=32, padded_vocab_size=32, make_vocab_size_divisible_by=8)
    shard = {
        "args": args,
        "checkpoint_version": 3.0,
        "model": {name: torch.ones(size) for name, size in shapes.items()},
    }
    for rank, expert_rank in product(range(mp), range(ep)):
        folder = root / f"mp_rank_{rank:02d}_{expert_rank:03d}"
        folder.mkdir()
        torch.save(shard, folder / "model_optim_rng.pt")


def save_cut_experts(root: Path, experts: int) -> None:
    save_experts(root, experts, mp=4)


def save_chunks(folder: Path, ranks: int, layers: int = 500) -> None:
    """A distributed checkpoint in which each rank holds one row of each matrix. A rank's chunks share their bytes."""
    archive = io.BytesIO()
    torch.save(torch.ones(1, HIDDEN), archive)
    for rank in range(ranks):
        (folder / f"__{rank}_0.distcp").write_bytes(archive.getvalue())
    saved = metadata.Metadata({}, {}, {})
    for layer in range(layers):
        key = f"transformer.layers.{layer}.mlp.dense_h_to_4h.weight"
        name, shape = f"model.{key}", torch.Size([ranks, HIDDEN])
        chunks = [
            metadata.ChunkStorageMetadata(torch.Size([rank, 0]), torch.Size([1, HIDDEN])) for rank in range(ranks)
        ]
        saved.state_dict_metadata[name] = metadata.TensorStorageMetadata(metadata.TensorProperties(), shape, chunks)
        saved.planner_data[name] = ("model", key)
        for rank in range(ranks):
            place = filesystem._StorageInfo(f"__{rank}_0.distcp", 0, archive.tell())
            saved.storage_data[metadata.MetadataIndex(name, [rank, 0], rank)] = place
    (folder / ".metadata").write_bytes(pickle.dumps(saved))


def save_tags(root: Path, count: int) -> None:
    first = root / "global_step0"
    first.mkdir()
    save(Gpt(layers=1, hidden=HIDDEN, heads=4, vocab=16), first, 2)
    for step in range(1, count):
        (root / f"global_step{step}").mkdir()
        for shard in first.iterdir():
            os.link(shard, root / f"global_step{step}" / shard.name)
    (root / "latest").write_text(f"global_step{count - 1}")


def save_unknown_models(root: Path, count: int) -> None:
    """As Trainer saves a model that no family knows."""
    for step in range(count):
        folder = root / f"checkpoint-{step}"
        folder.mkdir()
        (folder / "config.json").write_text('{"model_type": "novel"}')
        torch.save({"weight": torch.ones(HIDDEN, HIDDEN)}, folder / "pytorch_model.bin")


@dataclass(frozen=True)
class Case:
    name: str
    save: Callable[[Path, int], None]
    size: int
    options: Mapping[str, object]


CASES = [
    Case("96,000 tensors, ep=8 to mp=4 ep=8", save_experts, 400, {"mp": 4, "ep": 8}),
    Case("96,000 tensors into one file", save_experts, 400, {"mp": 1, "ep": 1}),
    Case("96,000 tensors, mp=4 ep=8 to mp=2", save_cut_experts, 400, {"mp": 2}),
    Case("200,000 chunks to mp=2", save_chunks, 400, {"mp": 2, "family": "deepspeed"}),
    Case("5,000 tags, mp=2 to 1", save_tags, 5000, {"mp": 1, "heads": 4}),
    Case("2,000 tags of an unknown model, as=hf", save_unknown_models, 2000, {"as": "hf"}),
]


def source_of(case: Case, workspace: Workspace, size: int) -> Path:
    return workspace.saved(f"{case.save.__name__}-{size}", lambda folder: case.save(folder, size))


def one_round(case: Case, workspace: Workspace) -> Iterator[tuple[str, float]]:
    tenth, source = (source_of(case, workspace, size) for size in (case.size // 10, case.size))
    with workspace.ckptfs() as ckptfs:
        yield "tenth", timed(lambda: size_of(ckptfs.mount(tenth, **case.options).path))[0]
    with workspace.ckptfs() as ckptfs:
        mounting, mount = timed(lambda: ckptfs.mount(source, **case.options))
        yield "mount", mounting
        yield "listing", timed(lambda: size_of(mount.path))[0]
        time.sleep(KERNEL_REMEMBERS)
        yield "again", timed(lambda: size_of(mount.path))[0]
        yield "memory", process_counter(mount.daemon.pid, "status", "VmHWM") * 1024


def measure(case: Case, workspace: Workspace) -> Row:
    samples = collect(workspace.rounds, lambda: one_round(case, workspace))
    return {
        "Work": case.name,
        "Mount": Figure(median(samples["mount"]), " s"),
        "Then `ls -lR`": Figure(median(samples["listing"]), " s"),
        "Both / both at a tenth of the size": Figure(
            (median(samples["mount"]) + median(samples["listing"])) / median(samples["tenth"]), at_most=20
        ),
        "Again": Figure(median(samples["again"]), " s"),
        "Peak memory": Figure(max(samples["memory"]) / MIB, " MiB", at_most=256),
    }


def run(workspace: Workspace, only: str) -> list[Row]:
    return [measure(case, workspace) for case in CASES if only in case.name.lower()]
