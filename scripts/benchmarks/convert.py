"""from_pretrained on a Megatron checkpoint under as=hf, beside the same files exported beforehand."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from benchmarks.measure import MIB, collect, in_new_process, settle, timed, watch_memory
from benchmarks.report import Figure, Row
from benchmarks.workspace import HEADS, HIDDEN, LAYER_BYTES, VOCAB, Workspace

transformers.logging.disable_progress_bar()

AS_HF = {"as": "hf"}


def llama(layers: int) -> Any:
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 3 * HIDDEN, "num_key_value_heads": HEADS // 2}
    return LlamaConfig(num_hidden_layers=layers, num_attention_heads=HEADS, vocab_size=VOCAB, **sizes)


def gpt2(layers: int) -> Any:
    return GPT2Config(n_layer=layers, n_embd=HIDDEN, n_head=HEADS, vocab_size=VOCAB, bos_token_id=0, eos_token_id=0)


@dataclass(frozen=True)
class Case:
    name: str
    architecture: Any
    configure: Any

    def save(self, folder: Path, layers: int) -> None:
        with torch.device("meta"):
            model = self.architecture(self.configure(layers)).half()
        model.to_empty(device="cpu").tie_weights()
        for weight in model.parameters():
            weight.data.view(torch.int16).random_(0, 0x3000)  # small positive numbers, drawn quickly
        model.save_pretrained(folder)

    def prepare(self, workspace: Workspace) -> tuple[Path, Path]:
        """The model as four ranks of Megatron hold it, and as real safetensors."""
        source, real = (workspace.folder / f"{self.architecture.__name__}-{kind}" for kind in ("megatron", "real"))
        if not real.exists():
            with workspace.scratch() as seed, workspace.ckptfs() as ckptfs:
                in_new_process(lambda: self.save(seed, max(1, round(workspace.gigabytes * 1e9 / LAYER_BYTES))))
                ckptfs.export(seed, mp=4, cache="off", **{"as": "megatron"}).rename(source)
                ckptfs.export(source / "release", cache="off", **AS_HF).rename(real)
        return source, real

    def load(self, name: str, folder: Any) -> Iterator[tuple[str, float]]:
        """from_pretrained only maps its files, so the time until every page is touched is taken too."""

        def open_and_touch() -> tuple[float, float]:
            opening, model = timed(lambda: self.architecture.from_pretrained(str(folder)))
            touching, _ = timed(lambda: [weight.data.view(-1)[::2048].sum() for weight in model.parameters()])
            return opening, opening + touching

        settle()
        return zip((name, f"{name}, touched"), in_new_process(open_and_touch))


CASES = [Case("Llama, 4 ranks as=hf", LlamaForCausalLM, llama), Case("GPT-2, 4 ranks as=hf", GPT2LMHeadModel, gpt2)]


def one_round(case: Case, workspace: Workspace) -> Iterator[tuple[str, float]]:
    source, real = case.prepare(workspace)
    yield from case.load("real", real)
    with workspace.ckptfs() as ckptfs:
        mounting, mount = timed(lambda: ckptfs.mount(source, **AS_HF))
        with watch_memory(mount.daemon.pid) as peak:
            yield from ((name, mounting + seconds) for name, seconds in case.load("first", mount))
            yield from case.load("again", mount)
        yield "memory", peak.bytes


def measure(case: Case, workspace: Workspace) -> Row:
    samples = collect(workspace.rounds, lambda: one_round(case, workspace))
    real, first, again = (median(samples[name]) for name in ("real", "first", "again"))
    return {
        "Work": case.name,
        "Real files": Figure(real, " s"),
        "First / real": Figure(first / real, at_most=1.5),
        "Again / real": Figure(again / real, at_most=1.5),
        "First, with every weight read": Figure(median(samples["first, touched"]) / median(samples["real, touched"])),
        "Daemon's memory": Figure(max(samples["memory"]) / MIB, " MiB", at_most=256),
    }


def run(workspace: Workspace, only: str) -> list[Row]:
    return [measure(case, workspace) for case in CASES if only in case.name.lower()]
