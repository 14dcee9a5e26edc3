"""From a fine-tuning checkpoint to a transformers model with every weight read, beside the usual converters."""

import contextlib
import io
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import deepspeed
import peft
import torch
import torch.distributed.checkpoint as dcp
import transformers
from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import fully_shard
from transformers import Olmo2Config, Olmo2ForCausalLM

from benchmarks.measure import MIB, collect, in_new_process, settle, size_of, timed, watch_memory
from benchmarks.report import Figure, Row
from benchmarks.workspace import HEADS, HIDDEN, VOCAB, Workspace
from jobs.job import start_distributed
from support.ranks import run_ranks

transformers.logging.disable_progress_bar()

RANKS = 2
LAYER_BYTES = 13 * HIDDEN * HIDDEN * 2
PAGE = 4096


def save_base(folder: Path, gigabytes: float) -> None:
    layers = max(1, round(gigabytes * 1e9 / LAYER_BYTES))
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 3 * HIDDEN, "num_attention_heads": HEADS}
    with torch.device("meta"):
        model = Olmo2ForCausalLM(Olmo2Config(num_hidden_layers=layers, vocab_size=VOCAB, eos_token_id=0, **sizes))
    for weight in model.bfloat16().to_empty(device="cpu").parameters():
        weight.data.view(torch.int16).random_(0x3000, 0x3E00)  # small positive numbers, drawn quickly
    model.save_pretrained(folder)


def opened(folder: Any, **options: Any) -> Any:
    return Olmo2ForCausalLM.from_pretrained(str(folder), **options)


def save_zero3(base: Path, folder: Path) -> None:
    """Before the first step, so with no moments, which neither contender needs."""

    def save(_rank: int) -> None:
        start_distributed()
        model = opened(base)
        buckets = {"reduce_bucket_size": 10**5, "stage3_prefetch_bucket_size": 10**5}
        config = {"train_batch_size": RANKS, "bf16": {"enabled": True}, "zero_optimization": {"stage": 3, **buckets}}
        engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
        engine.save_checkpoint(str(folder))

    run_ranks(RANKS, save)
    shutil.copy(base / "config.json", folder)


def save_distributed(base: Path, folder: Path) -> None:
    run_ranks(RANKS, lambda _: dcp.save(fully_shard(opened(base)).state_dict(), checkpoint_id=folder) and None)
    shutil.copy(base / "config.json", folder)


def save_adapter(base: Path, folder: Path) -> None:
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(opened(base), config).save_pretrained(str(folder))


def zero_to_fp32(source: Path, _base: Path, out: Path) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        convert_zero_checkpoint_to_fp32_state_dict(str(source), str(out), safe_serialization=True)
    shutil.copy(source / "config.json", out)


def to_torch_save(source: Path, _base: Path, out: Path) -> None:
    dcp_to_torch_save(source, out / "pytorch_model.bin")
    shutil.copy(source / "config.json", out)


def merge_and_unload(source: Path, base: Path, out: Path) -> None:
    peft.PeftModel.from_pretrained(opened(base), str(source)).merge_and_unload().save_pretrained(out)


@dataclass(frozen=True)
class Case:
    name: str
    save: Callable[[Path, Path], None]
    convert: Callable[[Path, Path, Path], None]
    view: dict[str, str]
    dtype: Any = torch.bfloat16

    def read_every_weight(self, folder: Any) -> None:
        for weight in opened(folder, dtype=self.dtype).parameters():
            weight.data.view(-1)[:: PAGE // weight.element_size()].sum()


AS_HF = {"as": "hf"}
CASES = [
    Case("ZeRO-3 in bf16; `zero_to_fp32.py`", save_zero3, zero_to_fp32, AS_HF),
    Case("ZeRO-3 in fp32; `zero_to_fp32.py`", save_zero3, zero_to_fp32, AS_HF | {"weights": "master"}, torch.float32),
    Case("FSDP; `dcp_to_torch_save`", save_distributed, to_torch_save, AS_HF),
    Case("LoRA of rank 16; `merge_and_unload`", save_adapter, merge_and_unload, {"lora": "merge"}),
]


def seconds_in_new_process(work: Callable[[], object]) -> float:
    settle()
    return in_new_process(lambda: timed(work)[0])


def one_round(case: Case, workspace: Workspace) -> Iterator[tuple[str, float]]:
    base = workspace.saved("olmo", lambda folder: save_base(folder, workspace.gigabytes))
    source = workspace.saved(case.save.__name__, lambda folder: case.save(base, folder))
    with workspace.scratch() as out:

        def convert_and_read() -> None:
            case.convert(source, base, out)
            case.read_every_weight(out)

        yield "converter", seconds_in_new_process(convert_and_read)
        yield "disk", size_of(out)
    with workspace.ckptfs() as ckptfs:
        mounting, mount = timed(lambda: ckptfs.mount(source, cache="off", **case.view))
        with watch_memory(mount.daemon.pid) as peak:
            yield "ckptfs", mounting + seconds_in_new_process(lambda: case.read_every_weight(mount))
        yield "memory", peak.bytes


def measure(case: Case, workspace: Workspace) -> Row:
    samples = collect(workspace.rounds, lambda: one_round(case, workspace))
    ours, theirs = median(samples["ckptfs"]), median(samples["converter"])
    return {
        "Work": case.name,
        "ckptfs": Figure(ours, " s"),
        "Converter": Figure(theirs, " s"),
        "Lead": Figure(theirs / ours, "x", at_least=2),
        "Converter's extra disk": Figure(max(samples["disk"]) / 1e9, " GB"),
        "Daemon's memory": Figure(max(samples["memory"]) / MIB, " MiB", at_most=256),
    }


def run(workspace: Workspace, only: str) -> list[Row]:
    return [measure(case, workspace) for case in CASES if only in case.name.lower()]
