"""The files that the manual's commands take for granted."""

import re
import shutil
from argparse import Namespace
from pathlib import Path

from support.models import Gpt
from support.mounts import REPOSITORY

MODEL = Gpt(heads=24, extra={"args": Namespace(num_attention_heads=24, make_vocab_size_divisible_by=4)})


def copy_of(original):
    return lambda path: (shutil.copytree if Path(original).is_dir() else shutil.copy)(original, path)


def save_hf_model(path):
    from convert.tiny import tiny  # transformers takes seconds to import

    tiny("llama").save_pretrained(path)


# What makes each, given its path.
SAMPLES = {
    "checkpoints": lambda path: MODEL.save_tag(path, 2),
    "hf-model": save_hf_model,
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
