"""A first read of a whole quantized view, beside the tool that would otherwise write it."""

import mmap
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.measure import MIB, collect, in_new_process, settle, timed, watch_memory
from benchmarks.report import Figure, Row
from benchmarks.workspace import Workspace
from serving import reference, tiny
from support import llama_cpp

transformers.logging.disable_progress_bar()

HIDDEN, VOCAB = 2048, 8192
LAYER_BYTES = 29 * HIDDEN * HIDDEN


def save_llama(folder: Path, gigabytes: float) -> None:
    layers = max(1, round((gigabytes * 1e9 - 4 * VOCAB * HIDDEN) / LAYER_BYTES))
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 4 * HIDDEN, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, vocab_size=VOCAB, **sizes))
    noise = torch.randn(VOCAB * HIDDEN).mul_(0.02).bfloat16()
    for serial, weight in enumerate(model.bfloat16().to_empty(device="cpu").parameters()):
        weight.data.view(-1).copy_(noise.roll(serial)[: weight.numel()])
    model.save_pretrained(folder)
    tiny.byte_pairs(folder)


def map_whole(file: Path) -> None:
    """As llama.cpp does. Every page is read before the call returns."""
    with file.open("rb") as opened:
        mmap.mmap(opened.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ).close()


def first_token(file: Path) -> None:
    command = [
        llama_cpp.program("completion"),
        "-m",
        file,
        "-p",
        "The",
        "-n",
        "1",
        "-c",
        "256",
        "-no-cnv",
        "--no-warmup",
    ]
    subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)


def compress(source: Path, quant: str, out: Path) -> None:
    """The library's scales, codes and packing for each weight, with no model built."""
    how, stored = reference.preset(quant).weights, tiny.tensors(source)
    for name in reference.projections(stored):
        stored |= {name + suffix: part for suffix, part in reference.stored_form(stored.pop(name), how).items()}
    save_file(stored, out)


def seconds(work: Callable[[], object]) -> float:
    settle()
    return in_new_process(lambda: timed(work)[0])


def one_round(quant: str, workspace: Workspace) -> Iterator[tuple[str, float]]:
    source = workspace.saved("llama-to-quantize", lambda folder: save_llama(folder, workspace.gigabytes))
    is_gguf = quant.startswith("q")

    def export_gguf(folder: Path) -> None:
        with workspace.ckptfs() as ckptfs:
            ckptfs.run("export", source, folder / "bf16", "-o", "as=gguf,cache=off")

    with workspace.scratch() as out:
        if is_gguf:
            ready = workspace.saved("gguf-to-quantize", export_gguf) / "bf16/model.gguf"
            map_whole(ready)
            yield "tool", seconds(lambda: llama_cpp.run("quantize", ready, out / "model.gguf", quant) and None)
            yield "real token", seconds(lambda: first_token(out / "model.gguf"))
        else:
            yield "tool", seconds(lambda: compress(source, quant, out / "model.safetensors"))

    def through_mount(name: str, read: Callable[[Path], None]) -> Iterator[tuple[str, float]]:
        with workspace.ckptfs() as ckptfs:
            mounting, mount = timed(lambda: ckptfs.mount(source, quant=quant))
            with watch_memory(mount.daemon.pid) as peak:
                yield name, mounting + seconds(lambda: read(next(mount.path.glob("model.*"))))
            yield "memory", peak.bytes
            mount.kill()  # rather than wait for the cache

    yield from through_mount("ckptfs", map_whole)
    if is_gguf:
        yield from through_mount("token", first_token)


def measure(quant: str, tool: str, workspace: Workspace) -> Row:
    samples = collect(workspace.rounds, lambda: one_round(quant, workspace))
    ours, theirs = median(samples["ckptfs"]), median(samples["tool"])
    row: dict[str, Any] = {
        "Work": f"`{quant}`; {tool}",
        "ckptfs": Figure(ours, " s"),
        "Tool": Figure(theirs, " s"),
        "Lead": Figure(theirs / ours, "x", at_least=2),
        "Daemon's memory": Figure(max(samples["memory"]) / MIB, " MiB", at_most=256),
    }
    if samples["token"]:
        row["First token"] = Figure(median(samples["token"]), " s")
        row["First token from a real file"] = Figure(median(samples["real token"]), " s")
    return row


def run(workspace: Workspace, only: str) -> list[Row]:
    llama_cpp.program("quantize")
    tools = {
        "q8_0": "`llama-quantize`",
        "q4_k_m": "`llama-quantize`",
        "fp8": "compressed-tensors",
        "w4a16": "compressed-tensors",
    }
    return [measure(quant, tool, workspace) for quant, tool in tools.items() if only in f"`{quant}`; {tool}"]
