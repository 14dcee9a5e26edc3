"""The files that the manual's commands take for granted."""

import json
import re
import shutil
from argparse import Namespace
from pathlib import Path

from optimizer import made_up
from support.models import Gpt
from support.mounts import REPOSITORY

MODEL = Gpt(heads=24, extra={"args": Namespace(num_attention_heads=24, make_vocab_size_divisible_by=4)})


def copy_of(original):
    return lambda path: (shutil.copytree if Path(original).is_dir() else shutil.copy)(original, path)


def save_hf_model(path):
    from convert.tiny import tiny  # transformers takes seconds to import

    tiny("llama").save_pretrained(path)


def save_chat_model(path):
    from serving import tiny

    tiny.save(path, "llama")


def save_zero3(path):
    path.mkdir()
    made_up.save(path / "global_step100", made_up.Training(MODEL).zero_files(1, 4, stage=3))
    (path / "latest").write_text("global_step100")


def save_config(path):
    sizes = {"n_embd": MODEL.hidden, "n_head": MODEL.heads, "n_layer": MODEL.layers, "vocab_size": MODEL.vocab}
    positions = len(MODEL.weights["position_embeddings.weight"])
    path.write_text(json.dumps({"model_type": "gpt2", "n_positions": positions} | sizes))


# What makes each, given its path.
SAMPLES = {
    "checkpoints": lambda path: MODEL.save_tag(path, 2),
    "zero3": save_zero3,
    "config.json": save_config,
    "hf-model": save_hf_model,
    "chat-model": save_chat_model,
    "tests/sample": copy_of(REPOSITORY / "tests/sample"),
    "train.py": copy_of(REPOSITORY / "tests/docs/train.py"),
    "docs/job.sbatch": copy_of(REPOSITORY / "docs/job.sbatch"),
}


def make_samples(folder, script):
    """Makes those that the script names."""
    for name, make in SAMPLES.items():
        if re.search(rf"(?:\$PWD/|(?<![\w/.-])){re.escape(name)}(?![\w.-])", script):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            make(folder / name)
