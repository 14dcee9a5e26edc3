"""The safetensors library judges a file that was read and written again."""

import json
import struct

import pytest
import safetensors
import safetensors.torch
import torch

from convert.tiny import tiny
from format import samples
from format.driver import Rewriter
from support.trees import assert_same

SUFFIX = ".safetensors"


@pytest.fixture
def rewrite(tmp_path):
    return Rewriter(tmp_path)


def by_hand(header, data):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(begin, end, dtype="U8", shape=None):
    return {"dtype": dtype, "shape": shape or [end - begin], "data_offsets": [begin, end]}


def test_tensors_pass_through(rewrite):
    dtypes = [name for name in samples.CLASSIC_DTYPES + samples.UNTYPED_DTYPES if name != "complex128"]
    want = samples.of_each(dtypes) | {"scalar": torch.tensor(2.0), "empty": torch.empty(0, 3), 'é "\\': torch.ones(1)}
    target = rewrite(safetensors.torch.save(want), suffix=SUFFIX)
    with safetensors.safe_open(target, "pt") as file:
        assert file.metadata() == {"format": "pt"}
        assert_same({name: file.get_tensor(name) for name in file.keys()}, want, ordered=False)  # noqa: SIM118


def test_notes_are_kept(rewrite):
    notes = {"format": "mlx", "licence": 'étape "3"', "": ""}
    source = safetensors.torch.save({"a": torch.ones(1)}, notes)
    with safetensors.safe_open(rewrite(source, suffix=SUFFIX), "pt") as file:
        assert file.metadata() == notes


@pytest.mark.parametrize("target", [None, "hf"])
def test_a_cast_keeps_the_notes(ckptfs, tmp_path, target):
    tiny("llama").save_pretrained(tmp_path)
    notes = {"format": "pt", "license": "apache-2.0"}
    weights = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors", notes)
    mount = ckptfs.mount(tmp_path, dtype="bf16", **{"as": target})
    with safetensors.safe_open(mount / "model.safetensors", "pt") as file:
        assert file.metadata() == notes
        assert_same(file.get_tensor("model.norm.weight"), weights["model.norm.weight"].bfloat16())


def test_every_type_that_the_library_saves_is_the_same_type_here(rewrite):
    bits = torch.arange(48, dtype=torch.uint8).reshape(3, 16) % 2
    want = {str(dtype).removeprefix("torch."): bits.clone().view(dtype) for dtype in safetensors.torch._SIZE}
    assert {"float4_e2m1fn_x2", "float8_e8m0fnu"} <= set(want)
    got = safetensors.torch.load_file(rewrite(safetensors.torch.save(want), suffix=SUFFIX))
    assert rewrite.tensors == {name: f"{name} {list(tensor.shape)}" for name, tensor in want.items()}
    for name, tensor in want.items():
        assert got[name].dtype == tensor.dtype and torch.equal(got[name].view(torch.uint8), bits)


@pytest.mark.parametrize(("dtype", "shape"), [("F4", [2, 3]), ("F6_E2M3", [4]), ("F6_E3M2", [4])])
def test_what_torch_has_no_tensor_for_is_refused(rewrite, dtype, shape):
    rewrite.refuses(by_hand({"a": entry(0, 3, dtype, shape)}, b"abc"), dtype, "no whole bytes", suffix=SUFFIX)


def test_any_order_is_read_and_wide_types_are_aligned(rewrite):
    source = by_hand({"wide": entry(3, 11, "F64", [1]), "narrow": entry(0, 3)}, b"abc" + struct.pack("<d", 0.5))
    target = rewrite(source, suffix=SUFFIX)
    assert list(rewrite.tensors) == ["narrow", "wide"]
    assert_same(safetensors.torch.load_file(target), safetensors.torch.load(source), ordered=False)
    assert target.read_bytes().index(struct.pack("<d", 0.5)) % 8 == 0


def test_no_tensors(rewrite):
    assert safetensors.torch.load_file(rewrite(by_hand({}, b""), suffix=SUFFIX)) == {}


def test_a_long_header(rewrite):
    tensors = {f'a "name", with {{{number}]': torch.tensor([number]) for number in range(5000)}
    assert_same(
        safetensors.torch.load_file(rewrite(safetensors.torch.save(tensors), suffix=SUFFIX)), tensors, ordered=False
    )


LONG_WITH_COMMA = json.dumps({"a" * 200_000: entry(0, 3)})[:-1].encode() + b", }"

REFUSED = {
    "a comma follows the last item": struct.pack("<Q", len(LONG_WITH_COMMA)) + LONG_WITH_COMMA + b"abc",
    "overlaps another": by_hand({"a": entry(0, 2), "b": entry(1, 3)}, b"abc"),
    "follows a gap": by_hand({"a": entry(1, 3)}, b"abc"),
    "1 bytes follow": by_hand({"a": entry(0, 2)}, b"abc"),
    "ends within tensor a": by_hand({"a": entry(0, 4)}, b"abc"),
    "ends within its header": by_hand({"a": entry(0, 3)}, b"abc")[:20],
    "do not match its shape": by_hand({"a": entry(0, 3, "F16")}, b"abc"),
    "impossible": by_hand({"a": entry(0, 3, shape=[2**40, 2**40])}, b"abc"),
    "as F7": by_hand({"a": entry(0, 3, "F7")}, b"abc"),
    "not valid JSON": struct.pack("<Q", 4) + b"{}\0\0",
    "which is the limit": struct.pack("<Q", 100_000_001) + b"{}",
    "written by torch.save": samples.saved({}),
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
}


@pytest.mark.parametrize("phrase", REFUSED)
def test_what_the_library_refuses_is_refused(rewrite, phrase):
    with pytest.raises(safetensors.SafetensorError):
        safetensors.torch.load(REFUSED[phrase])
    rewrite.refuses(REFUSED[phrase], phrase, suffix=SUFFIX)
