"""quant=int8 against DeepSpeed's quantizer, and the row schemes against GLM-130B's arithmetic done in torch."""

import errno
import json

import pytest
import torch

from support.docs import python_definitions
from support.judges import deepspeed_int8, deepspeed_load
from support.models import Gpt, noise, save_files, shard_name
from support.trees import assert_same, load

LINEARS = ("query_key_value.weight", "attention.dense.weight", "dense_h_to_4h.weight", "dense_4h_to_h.weight")
DENSE = "transformer.layers.1.attention.dense.weight"
FLOATS = [torch.float16, torch.bfloat16, torch.float32]


def assert_int8(folder, model, mp, **scheme):
    for rank in range(mp):
        state = model.state(mp, rank)
        state["module"], state["quant_scales"] = deepspeed_int8(state["module"], mp, **scheme)
        assert_same(load(folder / shard_name(rank)), state, f"rank {rank}")


@pytest.mark.parametrize("version", [0, 2.0])
@pytest.mark.parametrize(("saved", "mp"), [(4, 1), (2, 2), (1, 4), (4, 6)])
def test_int8_at_every_size(ckptfs, tmp_path, saved, mp, version):
    model = Gpt(version=version)
    assert_int8(ckptfs.mount(model.save(tmp_path, saved), mp=mp, quant="int8"), model, mp)


@pytest.mark.parametrize("dtype", FLOATS)
def test_int8_at_every_width(ckptfs, tmp_path, dtype):
    model = Gpt(dtype=dtype, layers=1)
    mount = ckptfs.mount(model.save(tmp_path, 3))
    for bits in range(2, 9):
        assert_int8(mount / f"mp2-int8-bits={bits}", model, 2, bits=bits)


# The smallest weight has 1152 elements and counts as an MLP's. A count that does not divide leaves further groups.
@pytest.mark.parametrize("groups", [1, 7, 100, 350, 576])
@pytest.mark.parametrize("extra", ["on", "off"])
def test_int8_with_any_groups(ckptfs, tmp_path, groups, extra):
    model = Gpt(layers=1)
    mount = ckptfs.mount(model.save(tmp_path, 3), mp=2, quant="int8", groups=groups, extra_grouping=extra)
    assert_int8(mount, model, 2, groups=groups, extra_grouping=extra == "on")


def test_int8_refuses_more_groups_than_elements(ckptfs, tmp_path):
    ckptfs.refuses(Gpt().save(tmp_path, 2), "attention.dense.weight", "groups=", quant="int8", groups=577)


@pytest.mark.parametrize("factor", [0.0, 1e-40, 1e-6, 1e30])
def test_int8_of_zero_tiny_and_huge_weights(ckptfs, tmp_path, factor):
    model = Gpt(dtype=torch.float32)
    model.weights[DENSE] *= factor
    assert_int8(ckptfs.mount(model.save(tmp_path, 2), mp=1, quant="int8"), model, 1)


def test_int8_with_groups_larger_than_a_read(ckptfs, tmp_path):
    model = Gpt(layers=1, hidden=768)
    assert_int8(ckptfs.mount(model.save(tmp_path, 4), mp=1, quant="int8", groups=1), model, 1, groups=1)


def test_int8_after_a_cast(ckptfs, tmp_path):
    mount = ckptfs.mount(Gpt(dtype=torch.float32).save(tmp_path, 2), mp=3, dtype="bf16", quant="int8")
    assert_int8(mount, Gpt(dtype=torch.bfloat16), 3)


def test_int8_equals_deepspeeds_loader_at_the_saved_size(ckptfs, tmp_path):
    source = Gpt().save(tmp_path, 2)
    theirs, scales = deepspeed_load(source, 2, 1, quantize=True)
    assert_same(load(ckptfs.mount(source, quant="int8") / shard_name(1)), theirs | {"quant_scales": scales})


def test_int8_warns_that_the_scales_must_be_applied(ckptfs, tmp_path):
    assert "quant_scales" in ckptfs.mount(Gpt().save(tmp_path, 2), quant="int8").log()


def test_int8_refuses_a_model_with_other_names(ckptfs, tmp_path):
    rules = tmp_path / "rules.json"
    rules.write_text(json.dumps({"tensors": [{"match": "*.proj.weight", "axis": 0}]}))
    state = {
        "module": {"word_embeddings.weight": noise("a", 8, 8), "net.proj.weight": noise("b", 8, 8)},
        "iteration": 1,
    }
    source = save_files(tmp_path / "source", [state])
    assert (ckptfs.mount(source, mp=2, family="glm", rules=rules) / shard_name(1)).exists()
    ckptfs.refuses(source, "quant=", mp=2, family="glm", rules=rules, quant="int8")


def by_rows(shard, bits):
    result = {}
    for name, weight in shard.items():
        result[name] = weight
        if name.endswith(LINEARS):
            scale = (weight.abs().amax(dim=1) / (2 ** (bits - 1) - 1)).half()
            values = (weight / scale.unsqueeze(1)).round().to(torch.int8)
            result[name] = values if bits == 8 else values[:, 0::2] << 4 | values[:, 1::2] & 0xF
            result[f"{name}_scale"] = scale
    return result


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    "model",
    [Gpt(glm130b=True), Gpt(), Gpt(dtype=torch.float32, version=2.0)],
    ids=["glm-130b", "glm", "megatron-fp32"],
)
def test_rows_are_quantized_after_slicing(ckptfs, tmp_path, model, bits):
    rules = tmp_path / "rules.json"
    rules.write_text(json.dumps({"facts": {"gated": True}}))
    layout = {"qkv": "interleaved", "rules": rules} if model.glm130b else {}
    mount = ckptfs.mount(model.save(tmp_path / "source", 4), heads=model.heads, **layout)
    for mp in (1, 4, 6):
        for rank in range(mp):
            want = model.state(mp, rank) | {"module": by_rows(model.shard(mp, rank), bits)}
            assert_same(load(mount / f"mp{mp}-row{bits}" / shard_name(rank)), want, ordered=False)


def test_a_row_of_zeros_stays_zero(ckptfs, tmp_path):
    model = Gpt()
    model.weights[DENSE][5] = 0
    shard = load(ckptfs.mount(model.save(tmp_path, 2), mp=1, quant="row8") / shard_name(0))["module"]
    assert not shard[DENSE][5].any()
    assert shard[f"{DENSE}_scale"][5] == 0


def test_row4_refuses_an_odd_number_of_columns(ckptfs, tmp_path):
    ckptfs.refuses(Gpt(hidden=36).save(tmp_path, 2), "attention.dense.weight", "row4", mp=4, quant="row4")


@pytest.mark.parametrize("quant", ["int8", "row8", "row4"])
@pytest.mark.parametrize("value", [float("nan"), float("inf"), float("-inf")])
def test_a_weight_that_is_not_finite_fails_the_read_by_name(ckptfs, tmp_path, quant, value):
    model = Gpt()
    model.weights[DENSE][-1, -1] = value
    mount = ckptfs.mount(model.save(tmp_path, 2), mp=3, quant=quant)
    with pytest.raises(OSError) as failure:
        (mount / shard_name(2)).read_bytes()
    assert failure.value.errno == errno.EIO
    assert DENSE in mount.errors()
    assert load(mount / shard_name(0))["module"][DENSE].dtype == torch.int8


@pytest.mark.parametrize(("quant", "bits"), [("int8", 8), ("row8", 8), ("row4", 4)])
def test_the_manuals_way_back_to_floats(ckptfs, tmp_path, quant, bits):
    model = Gpt(layers=3, dtype=torch.float32)
    for index, weight in enumerate(model.weights.values()):
        weight *= 1.2**index  # so that another weight's scales would be far off
    state = load(ckptfs.mount(model.save(tmp_path, 2), mp=3, quant=quant) / shard_name(1))
    manual = python_definitions("serving.md")
    got = manual["apply_group_scales"](state) if quant == "int8" else manual["apply_row_scales"](state, bits)

    want = model.shard(3, 1)
    assert got.keys() == want.keys()
    for name, weight in want.items():
        step = weight.abs().max().item() / (2 ** (bits - 1) - 1) if name.endswith(LINEARS) else 0
        torch.testing.assert_close(got[name], weight, rtol=0, atol=step)


def test_an_int8_source_keeps_each_ranks_scales_and_its_size(ckptfs, tmp_path):
    source = ckptfs.export(Gpt().save(tmp_path, 4), mp=2, quant="int8")
    again = ckptfs.export(source, mp=2)
    for rank in range(2):
        assert_same(load(again / shard_name(rank)), load(source / shard_name(rank)))
    ckptfs.refuses(source, "quant_scales", mp=1)
