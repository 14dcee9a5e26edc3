"""A ZeRO-2 job resumes at other sizes: through a mount, from real files, and after DeepSpeed's ds_to_universal.

Times run from "the checkpoint exists" to "every rank has loaded it", with all ranks loading at once.
Starting Python and building the model are left out for every contender, and so are
ds_to_universal's temporary files from its extra disk.
"""

import contextlib
import io
import logging
import warnings
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.checkpoint import ds_to_universal
from deepspeed.utils import logger

from benchmarks.measure import MIB, collect, in_new_process, settle, timed, watch_memory
from benchmarks.report import Figure, Row
from benchmarks.workspace import Workspace
from jobs import job
from jobs.launch import JOB_OPTIONS
from support.ranks import run_ranks

SAVED, RESUMED = (2, 2), (1, 3)  # TP, DP
NAME = "ZeRO-2, mp=2 dp=2 to mp=1 dp=3"
TAG = "global_step1"
HIDDEN = 768
LAYER_BYTES = 12 * HIDDEN * HIDDEN * 14  # bf16 weights, fp32 masters and two moments

# What ds_to_universal has to be told, in the checkpoint itself.
UNIVERSAL_INFO = {
    "universal_checkpoint_version": 0.2,
    "original_vocab_size": job.VOCAB,
    "vocabulary_parameter_patterns": [r".*word_embeddings\.weight"],
    "parameter_with_row_parallelism_patterns": [r".*(attention\.dense|dense_4h_to_h)\.weight"],
    "tp_replicated_parameter_patterns": [r".*(layernorm\.|position_embeddings\.|(dense|dense_4h_to_h)\.bias)"],
}


def make_engine(tp: int, **config: object) -> Any:
    logger.setLevel(logging.ERROR)
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(1)  # as under torchrun
    job.start_distributed()
    grid = job.Grid(tp)
    grid.get_tensor_model_parallel_world_size = grid.get_model_parallel_world_size
    grid.get_tensor_model_parallel_rank = grid.get_model_parallel_rank
    model = job.Gpt(grid)
    settings = job.make_config(Namespace(dtype="bf16", zero=2, config=config))
    settings["train_batch_size"] = job.MICRO_BATCH * grid.dp
    return deepspeed.initialize(model=model, optimizer=job.make_optimizer(model), mpu=grid, config=settings)[0]


def save_job(folder: Path, tp: int, dp: int) -> Path:
    def step_and_save(_rank: int) -> None:
        engine = make_engine(tp)
        engine.backward(sum(parameter.sum() for parameter in engine.parameters()))
        engine.step()
        engine.save_checkpoint(folder, client_state={"universal_checkpoint_info": UNIVERSAL_INFO})

    if not (folder / "latest").exists():
        run_ranks(tp * dp, step_and_save)
    return folder


def seconds_to_load(folder: Path, tag: str = TAG, **config: object) -> float:
    tp, dp = RESUMED

    def load(_rank: int) -> float:
        engine = make_engine(tp, **config)
        dist.barrier()
        seconds, (path, _) = timed(lambda: engine.load_checkpoint(folder, tag))
        assert path is not None
        return seconds

    settle()
    return float(max(run_ranks(tp * dp, load)))


def seconds_to_convert(source: Path, target: Path) -> float:
    """With the script's default numbers of workers."""
    arguments = Namespace(
        input_folder=str(source),
        output_folder=str(target),
        num_extract_workers=4,
        num_merge_workers=2,
        keep_temp_folder=False,
        strict=True,
        inject_missing_state=False,
    )

    def convert() -> float:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return timed(lambda: ds_to_universal.main(arguments))[0]

    settle()
    return in_new_process(convert)


def disk_bytes(folder: Path) -> int:
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*"))


def one_round(workspace: Workspace, source: Path, real: Path) -> Iterator[tuple[str, float]]:
    yield "real", seconds_to_load(real)
    with workspace.ckptfs() as ckptfs:
        mounting, mount = timed(lambda: ckptfs.mount(source, mp=RESUMED[0], dp=RESUMED[1], **JOB_OPTIONS))
        with watch_memory(mount.daemon.pid) as peak:
            yield "first", mounting + seconds_to_load(mount.path)
            yield "again", seconds_to_load(mount.path)
        mount.unmount()
        yield "memory", peak.bytes
        yield "disk", disk_bytes(ckptfs.cache_dir)
    with workspace.scratch() as converted:
        converting = seconds_to_convert(source / TAG, converted / TAG)
        yield "peer", converting + seconds_to_load(converted, checkpoint={"load_universal": True})
        yield "peer's disk", disk_bytes(converted)


def run(workspace: Workspace, only: str) -> list[Row]:
    if only not in NAME.lower():
        return []
    job.HIDDEN, job.LAYERS = HIDDEN, max(1, round(workspace.gigabytes * 1e9 / LAYER_BYTES))
    source = save_job(workspace.folder / "zero-source", *SAVED)
    real = save_job(workspace.folder / "zero-real", *RESUMED)
    samples = collect(workspace.rounds, lambda: one_round(workspace, source, real))
    result = {name: median(values) for name, values in samples.items()}
    percent = disk_bytes(source) / 100
    return [
        {
            "Work": NAME,
            "Real files": Figure(result["real"], " s"),
            "First / real": Figure(result["first"] / result["real"], at_most=1.5),
            "Again / real": Figure(result["again"] / result["real"], at_most=1.3),
            "DeepSpeed / real": Figure(result["peer"] / result["real"]),
            "Lead over DeepSpeed": Figure(result["peer"] / result["first"], "x", at_least=5),
            "Extra disk": Figure(result["disk"] / percent, "%", at_most=1),
            "DeepSpeed's extra disk": Figure(result["peer's disk"] / percent, "%"),
            "Daemon's memory": Figure(max(samples["memory"]) / MIB, " MiB", at_most=256),
        }
    ]
