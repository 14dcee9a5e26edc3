"""A record over 4 GiB, in the view and in the source. The sources are sparse files with a few marked rows."""

import os
import zipfile

import pytest
import torch

from support.models import Gpt, noise, shard_name
from support.trees import assert_same, load

EMBEDDING = "word_embeddings.weight"
MODEL = Gpt(layers=1, hidden=64, heads=4)
ROWS = (1 << 25) + 64  # of 128 bytes
MARKED = [0, ROWS // 2 - 1, ROWS // 2, (1 << 25) - 1, 1 << 25, ROWS - 1]


def mark(row):
    return noise(f"row {row}", MODEL.hidden, dtype=MODEL.dtype)


def save_sparse(folder, mp):
    rows = ROWS // mp
    for rank, state in enumerate(MODEL.states(mp)):
        path, shard = folder / shard_name(rank), state["module"]
        shard[EMBEDDING] = torch.empty(rows, MODEL.hidden, dtype=MODEL.dtype)
        with torch.serialization.skip_data():
            torch.save(state, path)
        places = load(path, map_location="meta")["module"]
        offsets = {name: tensor.untyped_storage()._checkpoint_offset for name, tensor in places.items()}
        writes = {offsets[name]: tensor for name, tensor in shard.items() if name != EMBEDDING}
        writes |= {offsets[EMBEDDING] + row % rows * 128: mark(row) for row in MARKED if row // rows == rank}
        with path.open("r+b") as file:
            for offset, tensor in writes.items():
                os.pwrite(file.fileno(), tensor.numpy().tobytes(), offset)
    return folder


@pytest.mark.parametrize(("saved", "mp"), [(2, 1), (1, 2)])
def test_rows_on_both_sides_of_4_gib(ckptfs, tmp_path, saved, mp):
    mount = ckptfs.mount(save_sparse(tmp_path, saved), mp=mp, crc="off", cache="off")
    rows = ROWS // mp
    for rank in range(mp):
        got, want = load(mount / shard_name(rank), mmap=True)["module"], MODEL.shard(mp, rank)
        embedding = got.pop(EMBEDDING)
        del want[EMBEDDING]
        assert_same(got, want)
        assert embedding.shape == (rows, MODEL.hidden)
        assert not embedding[1].any()
        for row in MARKED:
            if row // rows == rank:
                assert_same(embedding[row % rows], mark(row))


def test_the_crc_of_a_record_over_4_gib(ckptfs, tmp_path):
    mount = ckptfs.mount(save_sparse(tmp_path, 2), mp=1, cache="off")
    with zipfile.ZipFile(mount / shard_name(0)) as archive:
        assert max(record.file_size for record in archive.infolist()) == ROWS * 128 > 1 << 32
        assert archive.testzip() is None
