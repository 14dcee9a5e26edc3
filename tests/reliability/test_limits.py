"""Past a stated limit comes a clear refusal. Every run here is capped in memory and processor time, so work that
grows faster than its input is killed rather than waited for."""

import random
import resource
import struct
import zipfile

import pytest
import torch

from support.models import Gpt, save_files, shard_name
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


def with_weight(folder, tensor):
    return save_files(folder, [{"module": {"word_embeddings.weight": tensor}}])


HOSTILE = {
    "pickle size": (lambda folder: with_declared_size(folder, 1100 << 20, 2 << 20), "limit"),
    "nesting": (lambda folder: with_pickle(folder, PROTOCOL + b"N" + b"\x85" * 100_000 + b"."), "limit"),
    "object count": (lambda folder: with_pickle(folder, PROTOCOL + b"(" + b"N" * (17 << 20) + b"t."), "limit"),
    "inflated size": (lambda folder: with_declared_size(folder, 900 << 20, 100), "data.pkl"),
    "ranks": (lambda folder: with_rank(folder, 999_999), "at most 4096 ranks"),
    "scattered": (lambda folder: with_weight(folder, torch.zeros(9999).as_strided([600] * 3, [2, 3, 5])), "scattered"),
    "broadcast": (lambda folder: with_weight(folder, torch.zeros(1).expand(1 << 24, 1 << 24)), "contiguous"),
}


@pytest.mark.parametrize("case", HOSTILE)
def test_past_a_limit_comes_a_refusal(ckptfs, tmp_path, case):
    make, cause = HOSTILE[case]
    assert cause in export(ckptfs, make(tmp_path), status=1, mp=1)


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
