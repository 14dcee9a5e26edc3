"""Which mp_rank files with transformers' names are read by its families."""

import torch

from convert.tiny import saved, tiny
from support.models import shard_name
from support.mounts import contents
from support.trees import load


def test_a_view_that_needed_a_family_is_read_back_with_it(ckptfs, tmp_path):
    config = saved(tiny("llama", vocab_size=96), tmp_path) / "config.json"
    config.write_text(config.read_text().replace('"llama"', '"alpaca"'))
    halves = ckptfs.export(tmp_path, mp=2, family="hf-llama")
    whole = ckptfs.export(tmp_path, mp=1, family="hf-llama")
    assert contents(ckptfs.mount(halves, mp=1, family="hf-llama", strict="on").path) == contents(whole)


def test_deepspeeds_own_files_are_not_taken_for_such_a_view(ckptfs, tmp_path):
    halves = ckptfs.export(saved(tiny("llama", vocab_size=96), tmp_path), mp=2)
    for path in (halves / shard_name(0), halves / shard_name(1)):
        torch.save(load(path) | {"ds_version": "0.19.6"}, path)
    ckptfs.refuses(halves, "no rule of the family deepspeed covers", mp=1)
    ckptfs.refuses(halves, "was not written by ckptfs", "rules=FILE", mp=1, family="hf-llama")
