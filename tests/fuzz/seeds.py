"""Writes each fuzz target's first inputs to FOLDER/TARGET/. From tests/: python -m fuzz.seeds FOLDER"""

import io
import json
import pickle
import re
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import safetensors.torch
import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from format import samples, test_text
from format.samples import packed, records, saved
from fuzz import trees
from support.mounts import REPOSITORY, contents


def small_objects():
    """The samples, a member at a time: short inputs mutate to more effect."""
    for group in (samples.plain(), samples.spellings(), samples.exotics(), samples.foreign()):
        yield from group.values()
    yield samples.cycles()
    yield samples.NeedsSetter()


def without_crcs(archive):
    """A CRC of zero is not checked, so that a mutation gets past it."""
    for entry in zipfile.ZipFile(io.BytesIO(archive)).infolist():
        if entry.CRC:
            archive = archive.replace(entry.CRC.to_bytes(4, "little"), bytes(4))
    return archive


def torch_seeds():
    archive = saved(samples.views())
    unpacked = records(archive)
    variants = [archive, packed(unpacked, zipfile.ZIP_DEFLATED), packed(unpacked, zip64=True, comment=b"note")]
    return [archive, *map(without_crcs, variants)]


def pickle_seeds():
    return [records(saved(value, protocol=p))["archive/data.pkl"] for value in small_objects() for p in (2, 5)]


def legacy_seeds():
    return [saved(value, legacy=True) for value in small_objects()]


def safetensors_seeds():
    tensors = samples.of_each(["float16", "int64", "bool"]) | {"empty": samples.counting(0, 2)}
    return [safetensors.torch.save(tensors, {"format": "pt"}), safetensors.torch.save({})]


def json_seeds():
    value = {"numbers": samples.plain()["numbers"], "text": 'é😀\n"', "nested": [{"a": [None, True]}, {}, -1e999]}
    return [json.dumps(value).encode(), json.dumps(value, indent=2, ensure_ascii=False).encode("utf-8-sig")]


def yaml_seeds():
    return [text.encode() for text in test_text.DOCUMENTS]


def dcp_seeds():
    """A tensor in a grid of four chunks, and an object."""
    corners = [torch.Size([row, column]) for row in (0, 2) for column in (0, 3)]
    chunks = [dcp.ChunkStorageMetadata(corner, torch.Size([2, 3])) for corner in corners]
    entries = {
        "model.w": dcp.TensorStorageMetadata(dcp.TensorProperties(torch.float16), torch.Size([4, 6]), chunks),
        "steps.0": dcp.BytesStorageMetadata(),
    }
    stored = [dcp.MetadataIndex("model.w", corner) for corner in corners] + [dcp.MetadataIndex("steps.0")]
    ranges = {index: _StorageInfo("__0_0.distcp", 100 * number, 100) for number, index in enumerate(stored)}
    metadata = dcp.Metadata(entries, {"model.w": ("model", "w"), "steps.0": ("steps", 0)}, ranges)
    return [pickle.dumps(metadata, protocol) for protocol in (2, 4)]


def options_seeds():
    lists = [
        "mp=4,pp=2,vpp=2,ep=2,dp=3,stages=0:1:2:3:6,dtype=bf16,optimizer=drop",
        "tp=2,quant=int8,bits=4,groups=8,extra_grouping=off,as=megatron,dialect=local",
        r"family=glm,rules=a\,b.json,qkv=blocks,heads=4,kv_heads=2,vocab=67,vocab_multiple=8,replicas=mean",
        "cache=all,cache_max=40G,cache_dir=c,device=cuda:1,crc=off,io=cached,save=s,ro,x-systemd.automount",
    ]
    return [text.encode() for text in [*lists, "mp4-pp2-bf16", "mp8-int8-bits=4-groups=2", "mp1-as=hf"]]


def rules_seeds():
    """A file that only adds, an architecture, and each built-in family made to stand alone."""
    added = {"facts": {"heads": "2 * mp"}, "tensors": [{"match": "*.up.weight", "axis": 0, "sections": [1, 2]}]}
    yield json.dumps(added).encode()
    files = [json.loads(path.read_text()) for path in sorted(REPOSITORY.glob("reshard/rules/*/*.json"))]
    facts = {name for rules in files for name in rules.get("facts", {})}
    layer = {"up.weight": {"shape": "[6, 8]", "axis": 0, "hf": "adapter.up.weight"}}
    section = {"keys": {"wide": "is_wide"}, "absent": {"wide": False}, "only": {"clip": False}, "harmless": "note"}
    yield json.dumps(
        {"architecture": "new", "settings": {"is_wide": True}, "layer_tensors": layer, "hf": section}
    ).encode()
    for rules in (file for file in files if "family" in file):
        used = sorted(facts.intersection(re.findall(r"\w+", json.dumps(rules))))
        alone = {
            "extends": "deepspeed",
            "architecture": "transformer",
            "facts": dict.fromkeys(used, 2) | rules.get("facts", {}),
        }
        yield json.dumps(rules | alone).encode()


def cache_seeds():
    return [bytes([kind, 9, 0, 0, 255]) for kind in range(12)]


def view_seeds():
    for options, save in trees.SOURCES:
        with tempfile.TemporaryDirectory() as folder:
            save(Path(folder))
            files = {name: unchecked(data) for name, data in contents(folder).items()}
        yield b"\n==> ".join([options.encode(), *(name.encode() + b"\n" + data for name, data in files.items())])


def unchecked(data):
    return without_crcs(data) if data.startswith(b"PK") and data.count(b"PK\5\6") == 1 else data


SEEDS = {
    "options": options_seeds,
    "rules": rules_seeds,
    "cache": cache_seeds,
    "view": view_seeds,
    "dcp": dcp_seeds,
    "torch": torch_seeds,
    "pickle": pickle_seeds,
    "legacy": legacy_seeds,
    "safetensors": safetensors_seeds,
    "json": json_seeds,
    "yaml": yaml_seeds,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for target, seeds in SEEDS.items():
        folder = Path(sys.argv[1], target)
        folder.mkdir(parents=True, exist_ok=True)
        for index, seed in enumerate(seeds()):
            (folder / f"seed-{index}").write_bytes(seed)
