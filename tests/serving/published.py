"""SmolLM2-135M through each view that its rows of 576 allow, beside the reference tool's own result.

It takes some minutes and needs the hub, so it runs only by name: scripts/test tests/serving/published.py -s
"""

from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

from serving.reference import compress, encode_all, preset, save_like
from serving.tiny import tensors
from support import llama_cpp
from support.mounts import REPOSITORY

TEXT = REPOSITORY / "LICENSE"


@pytest.fixture(scope="module")
def source():
    files = "config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors"
    return Path([hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", file) for file in files][-1]).parent


@torch.no_grad()
def perplexity(folder, **how):
    tokens = torch.tensor(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT.read_text()).ids[:1024])
    model = AutoModelForCausalLM.from_pretrained(folder, **how)
    return model(tokens.view(4, -1), labels=tokens.view(4, -1)).loss.exp().item()


def compare(name, ours, theirs):
    print(f"\n{name}: perplexity {ours:.4f}; the reference's is {theirs:.4f}")
    assert ours == pytest.approx(theirs, rel=0.01)


@pytest.mark.parametrize("quant", ["fp8", "w8a16", "w4a16"])
def test_folders(ckptfs, source, tmp_path, quant):
    how = preset(quant, **({} if quant == "fp8" else {"group_size": 64})).weights
    _, values = encode_all(tensors(source), lambda weight: compress(weight, how))
    ours = perplexity(
        ckptfs.mount(source, quant=quant).path, quantization_config=CompressedTensorsConfig(dequantize=True)
    )
    compare(quant, ours, perplexity(save_like(source, tmp_path / "theirs", values)))


@pytest.mark.parametrize("quant", ["q8_0", "q4_0", "q4_k_m", "q6_k"])
def test_gguf(ckptfs, source, tmp_path, quant):
    llama_cpp.run("quantize", ckptfs.mount(source, **{"as": "gguf"}) / "model.gguf", tmp_path / "theirs.gguf", quant)
    ours = llama_cpp.perplexity(ckptfs.mount(source, quant=quant) / "model.gguf", TEXT)
    compare(quant, ours, llama_cpp.perplexity(tmp_path / "theirs.gguf", TEXT))


def test_llama_cpp_generates_what_transformers_does(ckptfs, source):
    prompt, file = "The capital of France is", ckptfs.mount(source, **{"as": "gguf"}, dtype="fp16") / "model.gguf"
    got = llama_cpp.run("completion", "-m", file, "-p", prompt, "-n", 24, "--temp", 0, "-no-cnv", "-c", 512).stdout
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    want = model.generate(torch.tensor([tokenizer.encode(prompt).ids]), max_new_tokens=24, do_sample=False)
    assert got.decode().strip() == tokenizer.decode(want[0].tolist()).strip()
