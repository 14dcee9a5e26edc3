"""The bytes of the readers and writers that test_every_source.py does not reach."""

import functools
import hashlib
import json

import pytest

from reliability.test_every_source import DIGESTS, digest
from support import pinned
from support.mounts import option_list
from support.sources import MADE_UP

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# A view's config= is a path from the folder in which its source was written.
VIEWS = [
    (pinned.fsdp_ranks, {"dp": 3}),
    (pinned.fsdp_ranks, {"dp": 1, "dtype": "bf16", "optimizer": "drop"}),
    (pinned.fsdp_ranks, {"as": "hf"}),
    (pinned.lora, {"lora": "merge"}),
    (pinned.lora, {"lora": "merge", "dtype": "bf16"}),
    (pinned.dora, {"lora": "merge"}),
    (pinned.one_file, {"dtype": "fp16"}),
    (pinned.one_file, {"as": "hf", "config": "config.json"}),
    (pinned.autotp, {"mp": 3, "dp": 2}),
    (pinned.autotp, {"as": "hf"}),
    (pinned.autotp, {"as": "hf", "weights": "master"}),
    (pinned.deepspeed_experts, {"ep": 1, "dp": 3}),
    (pinned.deepspeed_experts, {"ep": 4, "dp": 4}),
    (pinned.zero_2, {"mp": 3, "weights": "master"} | MADE_UP),
    (pinned.torchtitan, {"as": "hf", "config": "base"}),
    (pinned.torch_dist_buckets, {"format": "torch_dist"}),
    (pinned.torch_dist_buckets, {"mp": 4, "pp": 2}),
    (pinned.block_fp8, {"dtype": "bf16"}),
    (pinned.block_fp8, {"as": "megatron", "mp": 2}),
    (pinned.compressed_fp8, {"dtype": "fp32"}),
    (pinned.compressed_int4, {"dtype": "bf16"}),
    (pinned.mxfp4, {"dtype": "bf16"}),
    (pinned.llama, {"as": "gguf"}),
    (pinned.for_servers, {"as": "gguf"}),
    (pinned.for_servers, {"as": "gguf", "dtype": "fp16"}),
    (pinned.for_servers, {"quant": "fp8"}),
    (pinned.for_servers, {"quant": "fp8_block"}),
    (pinned.for_servers, {"quant": "w8a16"}),
    (pinned.for_servers, {"quant": "w4a16"}),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Writes each source once. Returns its folder and the path to mount."""

    @functools.cache
    def save(source):
        folder = tmp_path_factory.mktemp(source.__name__)
        return folder, pinned.save(source, folder)

    return save


def assert_pinned(got, section, key):
    assert got == DIGESTS.get(section, {}).get(key), json.dumps({section: {key: got}})


def label(value):
    return value.__name__ if callable(value) else option_list(value)


@pytest.mark.parametrize(("source", "view"), VIEWS, ids=label)
def test_the_bytes_of_a_view_are_pinned(ckptfs, saved, source, view):
    folder, path = saved(source)
    paths = {"config": folder / view["config"]} if "config" in view else {}
    got = digest(ckptfs.export(path, strict="on", **view | paths))
    assert_pinned(got, "other views", f"{label(source)}: {label(view)}")


@pytest.mark.parametrize("view", [{"as": "megatron", "format": "torch_dist"}, {"as": "torchtitan"}], ids=label)
def test_the_bytes_of_distributed_views_are_pinned(ckptfs, saved, view):
    _, path = saved(pinned.deepseek_v3)
    assert_pinned(digest(ckptfs.export(path, **view)), "distributed views", label(view))


@pytest.mark.parametrize("quant", ["fp8", "fp8_block", "w8a16", "w4a16", "q8_0", "q4_0", "q4_k_m", "q6_k"])
def test_the_weights_of_views_for_servers_are_pinned(ckptfs, saved, quant):
    """For the formats that have a config.json, VIEWS pins the whole folder too."""
    _, path = saved(pinned.for_servers)
    (weights,) = ckptfs.export(path, quant=quant).glob("model.*")
    assert_pinned(hashlib.sha256(weights.read_bytes()).hexdigest()[:32], "views for servers", quant)
