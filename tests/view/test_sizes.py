"""Any model-parallel size to any other, against shards cut straight from the whole model."""

from argparse import Namespace

import pytest
import torch

from support.judges import deepspeed_load
from support.models import Gpt, noise, piece, save_files, shard_name
from support.mounts import contents
from support.trees import assert_same, load

SIZES = [1, 2, 3, 4, 6, 12]


@pytest.mark.parametrize("version", [0, 1.0, 2.0, 3.0])
@pytest.mark.parametrize("saved", SIZES)
def test_every_size_from_every_size(ckptfs, tmp_path, saved, version):
    model = Gpt(version=version)
    mount = ckptfs.mount(model.save(tmp_path, saved), heads=model.heads)
    for mp in SIZES:
        model.assert_shards(mount / f"mp{mp}", mp)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_weights_keep_their_type(ckptfs, tmp_path, dtype):
    model = Gpt(dtype=dtype)
    model.assert_shards(ckptfs.mount(model.save(tmp_path, 3), mp=2), 2)


def test_ranks_past_ten_and_past_a_hundred_stay_in_order(ckptfs, tmp_path):
    model = Gpt(layers=1, hidden=102, heads=102, vocab=102)
    model.assert_shards(ckptfs.mount(model.save(tmp_path, 102), mp=2), 2)


def test_weights_under_model(ckptfs, tmp_path):
    model = Gpt(key="model", version=2.0)
    model.assert_shards(ckptfs.mount(model.save(tmp_path, 4), mp=6), 6)


@pytest.mark.parametrize(("qkv", "version"), [("blocks", 0), ("interleaved", 2.0)])
def test_bare_weights_take_the_layout_they_are_told(ckptfs, tmp_path, qkv, version):
    model = Gpt(key=None, version=version)
    model.assert_shards(ckptfs.mount(model.save(tmp_path, 4), mp=6, qkv=qkv), 6)


@pytest.mark.parametrize("sign", ["iteration", "args", "tracker"])
def test_no_version_means_blocks_given_a_sign_of_glm(ckptfs, tmp_path, sign):
    model = Gpt()
    extra = {"iteration": {"iteration": 7}, "args": {"args": Namespace(seed=1)}, "tracker": {}}[sign]
    save_files(tmp_path / "7", ({"module": model.shard(2, rank), **extra} for rank in range(2)))
    (tmp_path / ("latest_checkpointed_iteration.txt" if sign == "tracker" else "latest")).write_text("7")
    mount = ckptfs.mount(tmp_path, mp=3)
    assert_same(load(mount / "7" / shard_name(1)), {"module": model.shard(3, 1), **extra})


@pytest.mark.parametrize(("saved", "mp"), [(4, 1), (1, 4), (3, 2)])
def test_an_untied_head_is_cut_like_the_embedding(ckptfs, tmp_path, saved, mp):
    model = Gpt(head="untied")
    model.assert_shards(ckptfs.mount(model.save(tmp_path, saved), mp=mp), mp)


def test_glm_relative_positions_and_cross_attention(ckptfs, tmp_path):
    model = Gpt()
    layer = "transformer.layers.0."
    further = {  # name: shape, axis, sections
        layer + "attention.relative.weight": ((48, 48), 0, 1),
        "transformer.r_w_bias": ((12, 4), 0, 1),
        "transformer.r_r_bias": ((12, 4), 0, 1),
        layer + "cross_attention.query.weight": ((48, 48), 0, 1),
        layer + "cross_attention.key_value.weight": ((96, 48), 0, 2),
        layer + "cross_attention.key_value.bias": ((96,), 0, 2),
        layer + "cross_attention.dense.weight": ((48, 48), 1, 1),
    }

    def state(mp, rank):
        result = model.state(mp, rank)
        for name, (shape, axis, sections) in further.items():
            result["module"][name] = piece(noise(name, *shape), axis, mp, rank, sections)
        return result

    mount = ckptfs.mount(save_files(tmp_path, (state(2, rank) for rank in range(2))), mp=3)
    for rank in range(3):
        assert_same(load(mount / shard_name(rank)), state(3, rank))


def test_the_root_lists_the_sizes_that_the_heads_allow(ckptfs, tmp_path):
    mount = ckptfs.mount(Gpt(heads=6).save(tmp_path, 2), heads=6)
    assert sorted(path.name for path in mount.path.iterdir()) == ["mp1", "mp2", "mp3", "mp6"]


def test_with_no_head_count_the_mount_says_so(ckptfs, tmp_path):
    source = Gpt().save(tmp_path, 2)
    assert "only divisibility" in ckptfs.mount(source, mp=4).log()
    assert "only divisibility" not in ckptfs.mount(source, mp=4, heads=12).log()


def test_the_mount_names_the_layout_it_took(ckptfs, tmp_path):
    assert "blocks" in ckptfs.mount(Gpt(version=0).save(tmp_path / "a", 2), mp=4).log()
    assert "interleaved" in ckptfs.mount(Gpt(version=2.0).save(tmp_path / "b", 2), mp=4).log()


def test_a_view_is_a_source_too(ckptfs, tmp_path):
    model = Gpt()
    source = model.save(tmp_path, 4)
    stacked = ckptfs.mount(ckptfs.mount(source, mp=6), mp=3)
    model.assert_shards(stacked, 3)
    assert contents(stacked) == contents(ckptfs.mount(source, mp=3))


@pytest.mark.parametrize("version", [0, 1.0, 2.0])
@pytest.mark.parametrize(("saved", "mp"), [(4, 1), (4, 2), (2, 2), (1, 4), (2, 6)])
def test_deepspeeds_loader_agrees(ckptfs, tmp_path, saved, mp, version):
    # Its merge keeps only the first shard's piece of a head, so that is compared on splits alone.
    source = Gpt(version=version, head="untied" if mp >= saved else None).save(tmp_path, saved)
    mount = ckptfs.mount(source, mp=mp)
    for rank in range(mp):
        theirs, _ = deepspeed_load(source, mp, rank)
        assert_same(load(mount / shard_name(rank)), theirs | {"mp_world_size": mp})


def test_deepspeeds_loader_reads_a_size_it_could_not_have_made(ckptfs, tmp_path):
    model = Gpt()
    mount = ckptfs.mount(model.save(tmp_path, 4), mp=6)
    for rank in range(6):
        assert_same(deepspeed_load(mount, 6, rank)[0], model.state(6, rank))
