"""Sources and calls that must be refused at mount, and the words that tell the user why."""

import json
import os
import zipfile

import numpy as np
import pytest
import torch

from support.models import Gpt, save_files, shard_name

DENSE = "transformer.layers.1.attention.dense.weight"
THIRD = shard_name(2)


def remove(*ranks):
    return lambda folder: [(folder / shard_name(rank)).unlink() for rank in ranks]


def overwrite(data):
    return lambda folder: (folder / THIRD).write_bytes(data)


def keep_fraction(fraction):
    return lambda folder: os.truncate(folder / THIRD, int((folder / THIRD).stat().st_size * fraction))


def replace(state):
    return lambda folder: torch.save(state(), folder / THIRD)


def edit_weights(change):
    def state():
        result = Gpt().state(4, 2)
        change(result["module"])
        return result

    return replace(state)


def cut_off_legacy_file(folder):
    Gpt().save(folder, 4, _use_new_zipfile_serialization=False)
    keep_fraction(0.99)(folder)


def foreign_zip(folder):
    with zipfile.ZipFile(folder / THIRD, "w") as archive:
        archive.writestr("docs/readme.txt", "no tensors here")


def no_sign_of_the_layout(folder):
    save_files(folder, ({"module": Gpt().shard(4, rank)} for rank in range(4)))


def arrays_in_the_weights(name, ranks):
    def damage(folder):
        states = Gpt().states(4)
        for rank, state in enumerate(states):
            state["module"][name] = np.full(3, rank in ranks)
        save_files(folder, states)

    return damage


def descriptor_beside(opening):
    listed = json.dumps([shard_name(rank) for rank in range(4)])
    return lambda folder: (folder / "ds.json").write_text(f'{opening} "version": 2.0, "checkpoints": {listed}}}')


def stale_tracker(folder):
    remove(0, 1, 2, 3)(folder)
    Gpt().save_tag(folder, 2, "global_step1")
    (folder / "latest").write_text("global_step2")


# What happens to a good folder of 4 shards, and what the refusal must name.
DAMAGE = {
    "first rank missing": (remove(0), [shard_name(0)]),
    "middle rank missing": (remove(2), [THIRD]),
    "last rank missing": (remove(3), [shard_name(3)]),
    "half the ranks missing": (remove(2, 3), [THIRD]),
    "no shards": (remove(0, 1, 2, 3), ["no checkpoint"]),
    "empty file": (overwrite(b""), [THIRD, "empty"]),
    "cut in the middle": (keep_fraction(0.5), [THIRD, "cut"]),
    "cut in the directory": (keep_fraction(0.999), [THIRD, "cut"]),
    "legacy file cut": (cut_off_legacy_file, [THIRD, "cut"]),
    "text file": (overwrite(b"<html>404 Not Found</html>\n"), [THIRD]),
    "foreign zip": (foreign_zip, [THIRD]),
    "not a checkpoint": (replace(lambda: [1, 2, 3]), [THIRD]),
    "shard of another size": (replace(lambda: Gpt().state(3, 2)), [THIRD]),
    "shard of another width": (replace(lambda: Gpt(hidden=24).state(4, 2)), [THIRD]),
    "shard of another depth": (replace(lambda: Gpt(layers=3).state(4, 2)), [THIRD, "layers.2"]),
    "shard of another run": (
        replace(lambda: Gpt(seed=1).state(4, 2)),
        ["position_embeddings", "ranks 0 and 2", "replicas="],
    ),
    "shard of another step": (replace(lambda: Gpt().state(4, 2) | {"iteration": 200}), [THIRD, "iteration"]),
    "shard of another version": (replace(lambda: Gpt(version=2.0).state(4, 2)), [THIRD, "checkpoint_version"]),
    "tensor missing": (edit_weights(lambda shard: shard.pop(DENSE)), [THIRD, DENSE]),
    "tensor of another type": (edit_weights(lambda shard: shard.update({DENSE: shard[DENSE].float()})), [THIRD, DENSE]),
    "tensor of another shape": (edit_weights(lambda shard: shard.update({DENSE: shard[DENSE][1:]})), [THIRD, DENSE]),
    "an array for a weight": (arrays_in_the_weights(DENSE, ranks=[]), [DENSE, "cannot be cut"]),
    "arrays that differ": (arrays_in_the_weights("counts", ranks=[2]), ["counts", THIRD, "rules="]),
    "descriptor with a typo": (descriptor_beside('{"type": "Megatron",,'), ["ds.json:1", "descriptor"]),
    "descriptor with no type": (descriptor_beside('{"mp_size": 4,'), ["ds.json", "type"]),
    "layout unknown": (no_sign_of_the_layout, ["qkv="]),
    "bare weights": (lambda folder: Gpt(key=None).save(folder, 4), ["qkv="]),
    "version from the future": (lambda folder: Gpt(extra={"checkpoint_version": 4.0}).save(folder, 4), ["qkv="]),
    "tracker names no tag": (stale_tracker, ["latest", "global_step2"]),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_a_bad_source(ckptfs, tmp_path, case):
    damage, words = DAMAGE[case]
    damage(Gpt().save(tmp_path, 4))
    ckptfs.refuses(tmp_path, *words, mp=2)


# Options, the exit status, and what the refusal must name.
CALLS = [
    ({"mp": 5, "heads": 12}, 1, ["mp=5", "12 attention heads", "valid sizes: 1 2 3 4 6 12"]),
    ({"mp": 8, "heads": 12}, 1, ["mp=8", "12 attention heads"]),  # every shape divides, but a head would be cut
    ({"mp": 5}, 1, ["mp=5"]),
    ({"mp": 1, "heads": 7}, 1, ["heads"]),
    ({"mp": 2, "family": "nonesuch"}, 1, ["nonesuch", "glm"]),
    ({"mp": 0}, 2, ["mp"]),
    ({"mp": "two"}, 2, ["mp", "two"]),
    ({"mp": 2, "replica": "first"}, 2, ["replica", "replicas"]),
    ({"mp": 2, "qkv": "rows"}, 2, ["rows", "blocks", "interleaved"]),
    ({"dtype": "fp8"}, 2, ["fp8", "bf16"]),
    ({"quant": "int8", "bits": 9}, 2, ["bits"]),
    ({"quant": "int8", "bits": 1}, 2, ["bits"]),
    ({"quant": "int8", "groups": 0}, 2, ["groups"]),
]


@pytest.mark.parametrize(("options", "status", "words"), CALLS, ids=[str(options) for options, *_ in CALLS])
def test_a_bad_call(ckptfs, tmp_path, options, status, words):
    ckptfs.refuses(Gpt().save(tmp_path, 4), *words, status=status, **options)


DESCRIPTORS = {
    "missing shard": ({"checkpoints": [shard_name(0), "absent.pt"]}, ["absent.pt"]),
    "no list": ({"checkpoints": None}, ["checkpoints"]),
    "empty list": ({"checkpoints": []}, ["checkpoints"]),
    "wrong size": ({"mp_size": 3}, ["mp_size"]),
    "size in quotes": ({"mp_size": "2"}, ["mp_size", "quotes"]),
    "one shard twice": ({"checkpoints": [shard_name(0)] * 2}, [shard_name(0)]),
}


@pytest.mark.parametrize("case", DESCRIPTORS)
def test_a_bad_descriptor(ckptfs, tmp_path, case):
    change, words = DESCRIPTORS[case]
    path = Gpt().save(tmp_path, 2) / "model.json"
    path.write_text(
        json.dumps({"type": "Megatron", "checkpoints": [*map(shard_name, range(2))], "version": 0} | change)
    )
    ckptfs.refuses(path, *words, mp=1)


def test_a_missing_source(ckptfs, tmp_path):
    ckptfs.refuses(tmp_path / "absent", "absent", mp=2)


def test_a_refused_export_writes_nothing(ckptfs, tmp_path):
    source, target = Gpt().save(tmp_path / "source", 4), tmp_path / "target"
    assert "mp=5" in ckptfs.run("export", source, target, *ckptfs.options(mp=5), status=1).stderr
    assert not target.exists() or not any(target.iterdir())


def test_a_misspelt_layout_is_named(ckptfs, tmp_path):
    (tmp_path / "rules.json").write_text('{"family": "mine", "layout": "rank"}')
    source = Gpt(layers=1).save(tmp_path / "source", 2)
    ckptfs.refuses(source, 'the layout "rank"', " ranks ", mp=1, rules=tmp_path / "rules.json")
