"""Past a stated limit comes a clear refusal. Every run here is capped in memory and processor time, so work that
grows faster than its input is killed rather than waited for."""

import json
import random
import resource
import struct
import zipfile

import pytest
import torch

from optimizer.made_up import Training, save
from support.models import Gpt, noise, save_files, shard_name
from support.mounts import listing

PROTOCOL = b"\x80\x02"


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


def export(ckptfs, source, status, **options):
    target = ckptfs.scratch / "target"
    result = ckptfs.run("export", source, target, *ckptfs.options(**options), status=status, preexec_fn=capped)
    return result.stderr if status else target


def with_pickle(folder, pickle, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(folder / shard_name(0), "w", method) as archive:
        archive.writestr("archive/data.pkl", pickle)
        archive.writestr("archive/version", "3\n")
    return folder


def with_declared_size(folder, size, stored):
    """A deflated pickle of `stored` bytes whose entry in the directory promises `size` bytes."""
    path = with_pickle(folder, random.Random(0).randbytes(stored), zipfile.ZIP_DEFLATED) / shard_name(0)
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.rindex(b"archive/data.pkl") - 46 + 24, size)
    path.write_bytes(data)
    return folder


def with_rank(folder, rank):
    (Gpt().save(folder, 1) / shard_name(rank)).touch()
    return folder


def with_weight(folder, tensor, name="word_embeddings.weight"):
    return save_files(folder, [{"module": {name: tensor}}])


def with_records(folder, count):
    """A zip64 archive whose directory, a hole in the file, has room for that many entries."""
    size = 46 * count
    with open(folder / shard_name(0), "wb") as file:
        file.write(b"PK\3\4")
        file.seek(size)
        file.write(struct.pack("<4sQ12x4Q", b"PK\6\6", 44, count, count, size, 0))
        file.write(struct.pack("<4s4xQI", b"PK\6\7", size, 1) + b"PK\5\6" + bytes(18))
    return folder


def with_safetensors(folder, header, size=None, config_size=0):
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", size or len(text)) + text + bytes(4))
    (folder / "config.json").write_text('{"model_type": "llama"}'.ljust(config_size))
    return folder


def one_value(axes):
    return {"model.norm.weight": {"dtype": "F32", "shape": [1] * axes, "data_offsets": [0, 4]}}


def with_axes(folder, axes):
    model = Gpt(layers=1)
    model.weights["transformer.layers.0.attention.dense.weight"] = noise("dense", 48, 48, *[1] * (axes - 2))
    return model.save(folder, 2)


def with_zero(folder):
    save(folder, Training(Gpt(layers=1, hidden=128, heads=128, vocab=128)).zero_files(1, 1))
    return folder


def with_zero_rank(folder, rank):
    (with_zero(folder) / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt").touch()
    return folder


HOSTILE = {
    "pickle size": (lambda folder: with_declared_size(folder, 1100 << 20, 2 << 20), "limit"),
    "nesting": (lambda folder: with_pickle(folder, PROTOCOL + b"N" + b"\x85" * 100_000 + b"."), "limit"),
    "object count": (lambda folder: with_pickle(folder, PROTOCOL + b"(" + b"N" * (17 << 20) + b"t."), "limit"),
    "inflated size": (lambda folder: with_declared_size(folder, 900 << 20, 100), "data.pkl"),
    "ranks": (lambda folder: with_rank(folder, 999_999), "at most 4096 ranks"),
    "scattered": (lambda folder: with_weight(folder, torch.zeros(9999).as_strided([600] * 3, [2, 3, 5])), "scattered"),
    "broadcast": (lambda folder: with_weight(folder, torch.zeros(1).expand(1 << 24, 1 << 24)), "contiguous"),
    "zip records": (lambda folder: with_records(folder, (1 << 20) + 1), "more than 1048576 zip records"),
    "header size": (lambda folder: with_safetensors(folder, {}, size=100_000_001), "more than 100000000 bytes"),
    "configuration": (
        lambda folder: with_safetensors(folder, one_value(1), config_size=(16 << 20) + 1),
        "config.json is too large",
    ),
    "axes in safetensors": (lambda folder: with_safetensors(folder, one_value(9)), "more than 8 axes"),
    "axes in a pickle": (lambda folder: with_axes(folder, 9), "at most 8 axes"),
    "name": (lambda folder: with_weight(folder, torch.zeros(1), "w" * 1025), "longer than 1024 bytes"),
    "ZeRO rank": (lambda folder: with_zero_rank(folder, 999_999_999), "has ZeRO files for"),
}


@pytest.mark.parametrize("case", HOSTILE)
def test_past_a_limit_comes_a_refusal(ckptfs, tmp_path, case):
    make, cause = HOSTILE[case]
    assert cause in export(ckptfs, make(tmp_path), status=1, mp=1)


def test_a_rules_file_may_have_one_mebibyte(ckptfs, tmp_path):
    source, rules = Gpt(layers=1).save(tmp_path / "src", 1), tmp_path / "rules.json"
    rules.write_text("{}".ljust(1 << 20))
    export(ckptfs, source, status=0, mp=1, rules=rules)
    rules.write_text("{}".ljust((1 << 20) + 1))
    assert "the limit is 1 MiB" in export(ckptfs, source, status=1, mp=1, rules=rules)


def test_a_view_may_not_ask_for_too_many_stages_or_zero_files(ckptfs, tmp_path):
    source = with_zero(tmp_path)
    assert "at most 256 stages" in export(ckptfs, source, status=2, stages=":".join(map(str, range(258))))
    assert "more than 262144 ZeRO files" in export(ckptfs, source, status=1, mp=128, dp=2049)


def test_a_graph_that_doubles_at_every_level_passes_through(ckptfs, tmp_path):
    bomb = []
    for _ in range(100):
        bomb = [bomb, bomb]
    source = Gpt(extra={"notes": bomb}).save(tmp_path, 2)
    notes = torch.load(export(ckptfs, source, status=0, mp=1) / shard_name(0))["notes"]
    assert notes[0] is notes[1]


def test_ten_times_the_usual_number_of_tensors(ckptfs, tmp_path):
    """The largest public models have about 1,200 tensors."""
    model = Gpt(layers=1000, hidden=4, heads=4, vocab=4)
    target = export(ckptfs, model.save(tmp_path, 2), status=0, mp=1)
    assert listing(target) == [shard_name(0)]
    model.assert_shards(target, 1)
