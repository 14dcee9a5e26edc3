"""Megatron-LM's own trainer and loader, through jobs/megatron_job.py."""

import json
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager

import torch

from support.mounts import REPOSITORY

TOKENS = torch.arange(3, 19)[None]  # as in the job


def printed_flags(text):
    """From what a mount or `inspect` printed."""
    return shlex.split(re.search("a job loads it with (.*)", text)[1])


class Megatron:
    """The job, kept running. Flags are texts that spaces part, or lists of words."""

    def __init__(self, job, log):
        self.job, self.log = job, log

    def run(self, mode, ranks, *flags):
        words = [word for flag in flags for word in (flag.split() if isinstance(flag, str) else flag)]
        start = self.log.stat().st_size
        print(json.dumps([mode, ranks, *words]), file=self.job.stdin, flush=True)
        lines = []
        for line in self.job.stdout:
            lines += [json.loads(line)] if line.startswith("{") else []
            if lines and "status" in lines[-1]:
                break
        if lines[-1:] != [{"status": 0}] or len(lines) == 1:
            raise RuntimeError(f"Megatron failed: {self.log.read_bytes()[start:][-1500:].decode(errors='replace')}")
        return lines[:-1]

    def losses(self, ranks, *flags):
        return {line["step"]: line["loss"] for line in self.run("train", ranks, *flags)}

    def logits(self, ranks, folder, *flags):
        (line,) = self.run("logits", ranks, *flags, f"--exit-on-missing-checkpoint --load {folder}")
        return torch.tensor(line["logits"])


@contextmanager
def running_megatron(log):
    command = [sys.executable, REPOSITORY / "tests/jobs/megatron_job.py"]
    with (
        log.open("ab") as errors,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True) as job,
    ):
        yield Megatron(job, log)
