"""GLM-130B, in floats and from its int8 and int4 files, judged by shards cut from a whole model."""

import pytest
import torch

from support.models import Gpt, piece, save_files, shard_name
from support.trees import assert_same, load

BY_ROWS = ("query_key_value.weight", "dense_h_to_4h.weight")
BY_COLUMNS = ("attention.dense.weight", "dense_4h_to_h.weight")
MODEL = Gpt(glm130b=True)


def quantize(weight, bits):
    scale = weight.abs().amax(dim=1) / (2 ** (bits - 1) - 1)
    values = (weight / scale.unsqueeze(1)).round().to(torch.int8)
    return values if bits == 8 else values[:, 0::2] << 4 | values[:, 1::2] & 0xF, scale


def dequantize(values, scale, bits):
    if bits == 4:
        values = torch.stack([values >> 4, values << 4 >> 4], dim=2).flatten(1)
    return (values.float() * scale.float().unsqueeze(1)).half()


def quantized(model, bits, mp, rank, by_columns=None):
    """A rank's file. `by_columns(name)` replaces the integers and scales of a weight that is cut on axis 1."""
    weights = {}
    for name, weight in model.shard(mp, rank).items():
        weights[name] = weight
        if name.endswith(BY_ROWS + BY_COLUMNS):
            replaced = by_columns and name.endswith(BY_COLUMNS)
            weights[name], weights[f"{name}_scale"] = by_columns(name) if replaced else quantize(weight, bits)
    return model.state(mp, rank) | {"module": weights}


def save_quantized(folder, bits, mp, model=MODEL):
    files = [quantized(model, bits, mp, rank) for rank in range(mp)]
    save_files(folder, files)
    return [file["module"] for file in files]


@pytest.mark.parametrize(("saved", "mp"), [(1, 4), (4, 1), (4, 6)])
def test_it_is_not_taken_for_glm(ckptfs, tmp_path, saved, mp):
    mount = ckptfs.mount(MODEL.save_tag(tmp_path, saved, tag="49300"), mp=mp)
    assert "a glm-130b checkpoint" in mount.log()
    MODEL.assert_shards(mount / "49300", mp)
    assert (mount / "latest").read_text() == "49300"


def test_weights_alone_are_enough(ckptfs, tmp_path):
    mount = ckptfs.mount(save_files(tmp_path, ({"module": MODEL.shard(2, rank)} for rank in range(2))), mp=3)
    assert_same(load(mount / shard_name(1)), {"module": MODEL.shard(3, 1)})


def test_the_same_names_with_a_plain_mlp_are_refused(ckptfs, tmp_path):
    """ChatGLM's and GLM-130B's own --no-glu look so, and lay QKV out in either way."""
    plain = Gpt(version=2).shard(1, 0)
    shard = MODEL.shard(1, 0) | {name: weight for name, weight in plain.items() if "dense_h_to_4h" in name}
    ckptfs.refuses(save_files(tmp_path, [{"module": shard, "iteration": 1}]), "qkv=", mp=2)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("model", "saved", "mp"), [(MODEL, 2, 2), (MODEL, 2, 6), (MODEL, 1, 4), (Gpt(), 2, 4)])
def test_a_split_keeps_every_integer_and_scale(ckptfs, tmp_path, model, bits, saved, mp):
    source, parts = save_quantized(tmp_path, bits, saved, model), mp // saved
    mount = ckptfs.mount(tmp_path, mp=mp)
    for rank in range(mp):

        def sliced(name, stored=source[rank // parts], part=rank % parts):
            return piece(stored[name], 1, parts, part), stored[f"{name}_scale"]

        assert_same(load(mount / shard_name(rank)), quantized(model, bits, mp, rank, sliced))
    assert "requantizes" not in mount.log()


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("saved", "mp"), [(4, 1), (4, 2), (4, 6)])
def test_a_merge_requantizes_what_is_cut_by_columns_and_says_so(ckptfs, tmp_path, bits, saved, mp):
    source = save_quantized(tmp_path, bits, saved)
    mount = ckptfs.mount(tmp_path, mp=mp)
    for rank in range(mp):

        def merged(name, rank=rank):
            whole = torch.cat([dequantize(stored[name], stored[f"{name}_scale"], bits) for stored in source], 1)
            return quantize(piece(whole, 1, mp, rank), bits)

        assert_same(load(mount / shard_name(rank)), quantized(MODEL, bits, mp, rank, merged))
    assert "requantizes" in mount.log()


def test_quant_changes_the_width(ckptfs, tmp_path):
    stored = save_quantized(tmp_path, 8, 2)[1]
    mount = ckptfs.mount(tmp_path, quant="row4")
    got = load(mount / shard_name(1))["module"]
    assert list(got) == list(stored)
    for name in [name for name in stored if name.endswith(BY_ROWS + BY_COLUMNS)]:
        want = quantize(dequantize(stored[name], stored[f"{name}_scale"], 8), 4)
        assert_same((got[name], got[f"{name}_scale"]), want, name)
    assert "requantizes" in mount.log()


def test_a_size_that_would_halve_a_byte_needs_8_bits(ckptfs, tmp_path):
    stored = save_quantized(tmp_path, 4, 2, Gpt(glm130b=True, hidden=36))[0]
    ckptfs.refuses(tmp_path, "pairs of columns", "valid sizes: 1 2 3 6", mp=4, heads=12)
    name = "transformer.layers.0.attention.dense.weight"
    got = load(ckptfs.mount(tmp_path, mp=4, quant="row8") / shard_name(1))["module"]
    want = quantize(dequantize(stored[name], stored[f"{name}_scale"], 4)[:, 9:], 8)
    assert_same((got[name], got[f"{name}_scale"]), want)


def test_a_scale_of_the_wrong_length_is_refused(ckptfs, tmp_path):
    name = "transformer.layers.1.attention.dense.weight"
    files = [quantized(MODEL, 8, 2, rank) for rank in range(2)]
    files[1]["module"][f"{name}_scale"] = torch.ones(5).half()
    ckptfs.refuses(save_files(tmp_path, files), name, shard_name(1), "scale", mp=4)


def test_group_scales_are_not_resharded(ckptfs, tmp_path):
    source = ckptfs.export(Gpt().save(tmp_path, 2), mp=1, quant="int8", groups=4)
    ckptfs.refuses(source, "quant_scales", mp=2)
