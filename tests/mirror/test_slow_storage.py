"""What a mount asks of storage on which every read is slow."""

import json
import mmap

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from optimizer import made_up
from support.mirror import Mirror
from support.models import Gpt, shard_name
from support.trees import load

MODEL = Gpt(layers=2, hidden=1152, vocab=1152)  # 67 MB


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return MODEL.save(tmp_path_factory.mktemp("source"), mp=2)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize("crc", ["on", "off"])
@pytest.mark.parametrize("mp", [1, 3])
def test_each_byte_is_fetched_once_and_few_reads_wait_alone(ckptfs, source, tmp_path, mp, crc):
    with Mirror(source, tmp_path, milliseconds=5) as mirror:
        with ckptfs.mount(mirror, mp=mp, heads=MODEL.heads, crc=crc) as mount:
            MODEL.assert_shards(mount, mp)
        counts = mirror.counts()
    assert counts["bytes"] == pytest.approx(size_of(source), rel=0.01)
    assert counts["lone_reads"] < counts["reads"] / 3


def test_mounting_and_listing_fetch_little(ckptfs, source, tmp_path):
    with Mirror(source, tmp_path, milliseconds=1) as mirror:
        with ckptfs.mount(mirror, mp=3, heads=MODEL.heads) as mount:
            assert size_of(mount.path) > size_of(source)
        assert mirror.counts()["bytes"] < size_of(source) / 50


def test_one_rank_fetches_only_the_source_rank_that_it_is_cut_from(ckptfs, source, tmp_path):
    with Mirror(source, tmp_path, milliseconds=1) as mirror:
        with ckptfs.mount(mirror, mp=4, heads=MODEL.heads) as mount:
            load(mount / shard_name(0))
        assert mirror.counts()["bytes"] < size_of(source) / 2


def save_zero(folder):
    made_up.save(folder, made_up.Training(Gpt(layers=1, hidden=192)).zero_files(1, 60))
    return {"mp": 2, "heads": 12}


def save_safetensors(folder):
    """Each header is longer than what is first asked of a file."""
    folder.mkdir()
    index = {}
    for part in range(60):
        tensors = {f"layers.{part}.experts.{number}.weight": torch.zeros(8, 8) for number in range(400)}
        save_file(tensors, folder / f"model-{part + 1:05d}-of-00060.safetensors")
        index |= dict.fromkeys(tensors, f"model-{part + 1:05d}-of-00060.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    (folder / "config.json").write_text('{"model_type": "novel"}')
    return {"dtype": "bf16"}


@pytest.mark.parametrize("save", [save_zero, save_safetensors])
def test_the_headers_of_many_files_are_fetched_side_by_side(ckptfs, tmp_path, save):
    options = save(tmp_path / "source")
    with Mirror(tmp_path / "source", tmp_path, milliseconds=40) as mirror:
        with ckptfs.mount(mirror, **options) as mount:
            assert size_of(mount.path)
        assert mirror.counts()["lone_reads"] < 40


@pytest.fixture(scope="module")
def mapped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mapped")
    save_file(
        {f"w{index:02d}": torch.full([1024, 1024], float(index)) for index in range(24)}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text('{"model_type": "novel"}')
    return folder


def test_a_reader_of_one_mapped_tensor_fetches_little_else(ckptfs, mapped, tmp_path):
    with Mirror(mapped, tmp_path, milliseconds=1) as mirror:
        with ckptfs.mount(mirror, dtype="bf16") as mount, safe_open(mount / "model.safetensors", "pt") as file:
            assert file.get_tensor("w07").clone().eq(7).all()
        assert mirror.counts()["bytes"] < size_of(mapped) / 4


def share_fetched(ckptfs, source, tmp_path, read):
    """`read` gets the view's mapping, and its tensors' ranges in the order of the file."""
    with Mirror(source, tmp_path, milliseconds=1) as mirror:
        with (
            ckptfs.mount(mirror, dtype="bf16") as mount,
            (mount / "model.safetensors").open("rb") as file,
            mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as view,
        ):
            data = 8 + int.from_bytes(view[:8], "little")
            ranges = [entry["data_offsets"] for entry in json.loads(view[8:data]).values() if "shape" in entry]
            assert read(view, sorted((data + start, data + end) for start, end in ranges))
        return mirror.counts()["bytes"] / size_of(source)


def test_what_lies_between_the_tensors_that_a_loader_touches_is_fetched_ahead(ckptfs, mapped, tmp_path):
    share = share_fetched(ckptfs, mapped, tmp_path, lambda view, tensors: [view[start] for start, _ in tensors[:12]])
    assert 1 / 3 < share < 0.65


def save_sparse(folder, count, rows):
    """Zeros in fp32, with rows of 4 KiB."""
    size = rows << 12
    tensors = {
        f"w{index:02d}": {"dtype": "F32", "shape": [rows, 1024], "data_offsets": [index * size, (index + 1) * size]}
        for index in range(count)
    }
    header = json.dumps(tensors).encode().ljust(8184)
    folder.mkdir()
    (folder / "config.json").write_text('{"model_type": "novel"}')
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + count * size)
    return folder


def some_rows_of_one_tensor(view, tensors):
    return [view[place] for place in range(*tensors[1], 3 << 19)]


def an_eighth_of_each_tensor(view, tensors):
    return [len(view[start : start + (end - start) // 8]) for start, end in tensors]


def the_second_half_of_each_tensor_in_any_order(view, tensors):
    return [len(view[(start + end) // 2 : end]) for start, end in tensors[::2] + tensors[1::2]]


@pytest.mark.parametrize(
    ("read", "most"),
    [
        (some_rows_of_one_tensor, 0.02),
        (an_eighth_of_each_tensor, 0.29),
        (the_second_half_of_each_tensor_in_any_order, 0.8),
    ],
)
def test_a_reader_of_parts_of_a_mapped_file_leaves_the_rest(ckptfs, tmp_path, read, most):
    assert share_fetched(ckptfs, save_sparse(tmp_path / "source", 24, 8192), tmp_path, read) < most
