"""Tiny source trees for the `view` target: the options to read each with, and a function that saves it."""

from layout.megatron_models import Job, Megatron
from layout.pipeline_models import Pipe
from optimizer.made_up import Training, save
from support.models import Gpt


def tiny(**how):
    return Gpt(layers=1, hidden=4, heads=2, vocab=6, positions=2, **how)


TRAINING = Training(tiny())
MEGATRON = Megatron(layers=2, hidden=4, heads=2, groups=2, inner=4, vocab=6, biased=False, experts=2)

SOURCES = [
    ("mp=2,dtype=bf16", lambda folder: tiny(head="tied").save_tag(folder, 1)),
    ("mp=1,quant=int8,groups=2", lambda folder: tiny(version=2).save(folder, 2)),
    ("mp=1,replicas=mean,vocab=6,vocab_multiple=4", lambda folder: tiny(vocab_multiple=4).save(folder, 2)),
    ("mp=2,quant=row4", lambda folder: tiny().save(folder, 1, _use_new_zipfile_serialization=False)),
    ("mp=2", lambda folder: save(folder, TRAINING.files(TRAINING.plain, 1))),
    ("mp=2,dp=1", lambda folder: save(folder, TRAINING.zero_files(1, 2, stage=2))),
    ("mp=1,dp=2", lambda folder: save(folder, TRAINING.zero_files(1, 1, stage=3))),
    ("mp=2,pp=1,ep=2", lambda folder: MEGATRON.save(folder, Job(pp=2))),
    ("mp=2,vocab=50", lambda folder: Pipe("gpt-neox", blocks=1).save(folder, 1, 1)),
]
