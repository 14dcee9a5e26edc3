"""llama.cpp's programs, which read a GGUF file with their default shared mapping."""

import json
import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np

from support.conda import conda_prefix


def program(tool):
    return conda_prefix("llama.cpp") / f"bin/llama-{tool}"


def run(tool, *words, text=""):
    done = subprocess.run([program(tool), *map(str, words)], input=text.encode(), capture_output=True, timeout=900)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done


def tokenize(file, text):
    return json.loads(run("tokenize", "-m", file, "--stdin", "--ids", "--no-escape", text=text).stdout)


def last_logits(file, prompt, context=256):
    with TemporaryDirectory() as out:
        flags = "--no-escape", "-c", context, "-t", 1, "--save-logits", "--logits-output-dir", out
        flags += "-ctk", "f32", "-ctv", "f32", "-fa", "off"
        run("debug", "-m", file, "-p", prompt, *flags)
        return np.fromfile(next(f for f in Path(out).glob("*.bin") if not f.stem.endswith("-tokens")), np.float32)


def perplexity(file, text_file):
    done = run("perplexity", "-m", file, "-f", text_file, "-c", 256, "--chunks", 4)
    return float(re.search(rb"PPL = ([\d.]+)", done.stdout + done.stderr)[1])


def tensors(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def keys(file):
    return {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}
