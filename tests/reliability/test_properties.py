"""Random models, source layouts, views, options and read ranges, against shards cut from the whole model."""

import os
import random

import pytest
import torch

from layout import test_llama as llama
from layout.megatron_models import Job, Megatron
from layout.pipeline_models import VOCAB, Pipe
from optimizer import made_up
from support.models import Gpt, shard_name
from support.mounts import contents
from support.trees import assert_same, load

SEEDS = range(int(os.environ.get("CKPTFS_SEEDS", "12")))
FLOATS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def divisors(number):
    return [size for size in range(1, number + 1) if number % size == 0]


def coin(generator):
    return generator.random() < 0.5


def any_gpt(generator, **fixed):
    heads = generator.choice([2, 4, 6])
    return Gpt(
        layers=generator.randint(1, 3),
        hidden=heads * generator.randint(1, 20),
        heads=heads,
        vocab=generator.randint(1, 99),
        vocab_multiple=generator.choice([1, 3, 8]),
        dtype=generator.choice(list(FLOATS.values())),
        version=generator.randrange(4),
        **fixed,
    )


# Each of these saves a source, and returns the options of a view and a function that checks it.


def deepspeed(generator, folder):
    model = any_gpt(
        generator, head=generator.choice([None, "tied", "untied"]), key=generator.choice(["module", "model"])
    )
    saved, mp = generator.choices(divisors(model.heads), k=2)
    dtype = generator.choice([None, *FLOATS])
    model.save(folder, saved, _use_new_zipfile_serialization=coin(generator), pickle_protocol=generator.randint(2, 5))

    def check(view):
        for rank in range(mp):
            expected = model.state(mp, rank)
            weights = expected[model.key]
            weights.update({name: weight.to(FLOATS.get(dtype, model.dtype)) for name, weight in weights.items()})
            assert_same(load(view / shard_name(rank)), expected)

    return {"mp": mp, "dtype": dtype, "vocab": model.vocab, "vocab_multiple": model.vocab_multiple}, check


def zero(generator, folder):
    training = made_up.Training(any_gpt(generator))
    stage = generator.choice([2, 3])
    (saved, saved_dp), (mp, dp) = [
        (generator.choice(divisors(training.model.heads)), generator.randint(1, 5)) for _ in "ab"
    ]
    made_up.save(folder, training.zero_files(saved, saved_dp, stage))
    return training.options | {"mp": mp, "dp": dp}, lambda view: made_up.assert_files(
        view, training.zero_files(mp, dp, stage)
    )


def megatron(generator, folder):
    model = Megatron(
        names=generator.choice(["local", "te", "legacy"]),
        layers=4,
        groups=generator.choice([6, 12]),
        vocab=generator.randint(1, 99),
        gated=coin(generator),
        biased=coin(generator),
        tied=coin(generator),
        experts=generator.choice([0, 2]),
    )
    saved, job = [
        Job(
            generator.choice([1, 2, 3]),
            *generator.choice([(1, 1), (2, 1), (2, 2), (4, 1)]),
            generator.randint(1, model.experts or 1),
        )
        for _ in "ab"
    ]
    model.save(folder, saved)
    return job.options(), lambda view: model.assert_view(view.path, job)


def pipeline(generator, folder):
    kind = generator.choice(["bloom", "megatron-deepspeed", "gpt-neox"])
    model = Pipe(kind, gated=coin(generator), summed=kind == "gpt-neox" and coin(generator))
    saved, mp = generator.sample([1, 2, 3, 4], 2)
    saved_pp, pp = generator.choices([1, 2, 4], k=2)
    model.save(folder, saved, saved_pp)
    return {"mp": mp, "pp": pp, "vocab": VOCAB}, lambda view: model.assert_view(view, mp, pp)


def meta_llama(generator, folder):
    dialect = generator.choice(["llama2", "llama3"])
    sizes = divisors(llama.KV_HEADS)
    folder.mkdir()
    llama.save(folder, dialect, generator.choice(sizes[1:]))
    mp = generator.choice(sizes)
    return {"mp": mp}, lambda view: llama.assert_shards(view, dialect, mp)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", [deepspeed, zero, megatron, pipeline, meta_llama])
def test_any_view_of_any_source(ckptfs, tmp_path, family, seed):
    generator = random.Random(f"{family.__name__} {seed}")
    view, check = family(generator, tmp_path / "source")
    choices = {"io": ["direct", "cached"], "cache": ["auto", "all", "off"], "crc": ["on", "off"]}
    options = view | {key: generator.choice(values) for key, values in choices.items()}

    # Ranges first, while nothing has been worked out yet.
    mount = ckptfs.mount(tmp_path / "source", **options)
    ranges = []
    for path in generator.choices(sorted(path for path in mount.path.rglob("*") if path.is_file()), k=30):
        offset, size = generator.randrange(path.stat().st_size), generator.choice([1, 7, 4097, 1 << 17])
        with path.open("rb", buffering=0) as file:
            ranges.append((str(path.relative_to(mount)), offset, size, os.pread(file.fileno(), size, offset)))

    check(mount)
    whole = contents(mount)
    assert all(data == whole[name][offset : offset + size] for name, offset, size, data in ranges)
