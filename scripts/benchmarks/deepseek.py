"""DeepSeek-V3's shapes in files that have no data, as transformers and as Megatron-LM would save them."""

import json
import pickle
import struct
from collections.abc import Iterator
from functools import cache
from itertools import product
from math import prod
from pathlib import Path
from tempfile import TemporaryFile

import torch
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint.filesystem import _StorageInfo
from transformers import AutoModelForCausalLM, DeepseekV3Config

from support.mounts import Ckptfs

FILES = 163
MARGIN = 2048  # an archive of one tensor has its headers and its directory within this of its ends


def shapes(config: DeepseekV3Config) -> Iterator[tuple[str, tuple[int, ...]]]:
    """With the experts one by one, as they are published."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        prefix, _, kind = name.partition(".experts.")
        if not kind:
            yield name, tensor.shape
            continue
        parts = kind.split("_")[:-1]
        for expert, part in product(range(len(tensor)), parts):
            yield f"{prefix}.experts.{expert}.{part}_proj.weight", (tensor.shape[1] // len(parts), tensor.shape[2])


def save_for_transformers(folder: Path) -> None:
    config = DeepseekV3Config()
    config.save_pretrained(folder)
    tensors, index = list(shapes(config)), {}
    for part in range(FILES):
        header, end, file_name = {}, 0, f"model-{part + 1:05}-of-{FILES:05}.safetensors"
        for name, shape in tensors[part * len(tensors) // FILES : (part + 1) * len(tensors) // FILES]:
            header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * prod(shape)]}
            index[name] = file_name
        text = json.dumps(header).encode()
        with (folder / file_name).open("wb") as file:
            file.truncate(file.write(struct.pack("<Q", len(text)) + text) + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


@cache
def empty_archive(shape: tuple[int, ...]) -> tuple[bytes, bytes, int]:
    """Its first bytes, its last, and its length."""
    with TemporaryFile() as file, torch.serialization.skip_data():
        torch.save(torch.empty(shape, dtype=torch.bfloat16), file)
        length = file.seek(0, 2)
        file.seek(0)
        head = file.read(MARGIN)
        file.seek(max(length - MARGIN, 0))
        return head, file.read(), length


def chunks_of(name: str, shape: tuple[int, ...]) -> Iterator[meta.ChunkStorageMetadata]:
    """One for each expert, and one for each half of a gated MLP, as a job with no tensor parallelism saves them."""
    size = [1, *shape[1:]] if ".experts.experts." in name else list(shape)
    if name.endswith("linear_fc1.weight"):
        size[-2] //= 2
    for start in product(*map(range, [0] * len(shape), shape, size)):
        yield meta.ChunkStorageMetadata(torch.Size(start), torch.Size(size))


def save_torch_dist(ckptfs: Ckptfs, source: Path, folder: Path) -> None:
    """The keys, the objects and common.pt come from a view of `source`."""
    view = ckptfs.mount(source, format="torch_dist", crc="off", **{"as": "megatron"}) / "release"
    for name in "common.pt", "metadata.json":
        (folder / name).write_bytes((view / name).read_bytes())
    listed = pickle.loads((view / ".metadata").read_bytes())
    blank = next(place for index, place in listed.storage_data.items() if index.offset is None)
    with (view / blank.relative_path).open("rb") as file:
        file.seek(blank.offset)
        extra_state = file.read(blank.length)
    listed.storage_data = {}
    files = [(folder / f"__{rank}_0.distcp").open("wb") for rank in range(FILES)]
    for number, (name, entry) in enumerate(listed.state_dict_metadata.items()):
        file = files[number % FILES]
        if isinstance(entry, meta.BytesStorageMetadata):
            place = _StorageInfo(Path(file.name).name, file.tell(), file.write(extra_state))
            listed.storage_data[meta.MetadataIndex(name)] = place
            continue
        entry.chunks = list(chunks_of(name, entry.size))
        for chunk in entry.chunks:
            head, tail, length = empty_archive(tuple(chunk.sizes))
            place = _StorageInfo(Path(file.name).name, file.tell(), length)
            listed.storage_data[meta.MetadataIndex(name, chunk.offsets)] = place
            file.write(head)
            file.seek(place.offset + length - len(tail))
            file.write(tail)
    for file in files:
        file.close()
    (folder / ".metadata").write_bytes(pickle.dumps(listed))
