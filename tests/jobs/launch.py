"""Run a training job on forked ranks."""

import gc

from jobs import job
from support.ranks import run_ranks

# What the job's checkpoints do not record, as mount options.
JOB_OPTIONS = {"qkv": "interleaved", "heads": job.HEADS, "vocab": job.VOCAB, "vocab_multiple": job.VOCAB_MULTIPLE}


def launch(ranks, train=job.train, **options):
    """Returns the loss curve. `options` are the job's arguments: tp=2, zero=1, load=folder, steps=5."""
    args = job.make_parser().parse_args([])
    vars(args).update({key: str(value) if key in ("load", "save") else value for key, value in options.items()})

    def run(_rank):
        gc.freeze()  # DeepSpeed collects often, and would walk all that was imported
        return train(args)

    return run_ranks(ranks, run)[0]


def distance(curve, reference):
    """The largest difference between two loss curves of equal length."""
    return max(abs(a - b) for a, b in zip(curve, reference, strict=True))
