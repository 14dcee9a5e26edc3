"""Objects and archives that cover the formats. The tests rewrite them, and the fuzzers start from them."""

import argparse
import collections
import dataclasses
import enum
import io
import pathlib
import random
import zipfile

import numpy as np
import torch

CLASSIC_DTYPES = [
    "float32",
    "float16",
    "bfloat16",
    "float64",
    "int8",
    "uint8",
    "int16",
    "int32",
    "int64",
    "bool",
    "complex64",
    "complex128",
]
UNTYPED_DTYPES = ["uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"]


def counting(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).reshape(shape)


def of_each(names):
    """A [2, n] tensor of every type, over the same bytes."""
    pattern = (torch.arange(64) % 3 == 0).to(torch.uint8).reshape(2, 32)
    return {name: pattern.clone().view(getattr(torch, name)) for name in names}


def views():
    flat = counting(24)
    return {
        "flat": flat,
        "same": flat,
        "part": flat[4:10].view(2, 3),
        "transposed": flat.view(4, 6).t(),
        "expanded": flat[:3].expand(5, 3),
        "scalar": flat[7],
        "empty": torch.empty(0, 3),
        "empty_part": flat[24:],
    }


def with_note(tensor):
    tensor.note = {"partition_dim": 1}
    return tensor


def plain():
    """What weights_only=True loads."""
    return {
        "dtypes": of_each(CLASSIC_DTYPES),
        "views": views(),
        "state_dict": torch.nn.BatchNorm1d(3).state_dict(),
        "parameter": torch.nn.Parameter(counting(2, 3)),
        "numbers": [0, 255, 256, 65536, -1, 2**31, -(2**31) - 1, 2**63, -(2**63), -(2**200), 0.1, -0.0, float("nan")],
        "strings": ["", "é\n\0", "\ud800", "x" * 300, b"\0\xff", bytearray(b"ab")],
        "keys": {None: 0, 1: 1, "1": 2, (1, 2): 3, 0.5: 4},
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cpu")],
        "others": [None, True, (), {3}, 1j, collections.Counter("aab")],
        "past_short_memo": [[index] for index in range(260)],
    }


class Tagged(torch.Tensor):
    pass


def spellings():
    """The other ways in which torch pickles a tensor."""
    return {
        "untyped": of_each(UNTYPED_DTYPES),
        "untyped_part": counting(8).view(torch.uint16)[3:9:2],
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "needs_grad": counting(2).requires_grad_(),
        "noted": with_note(counting(3)),
        "noted_untyped": with_note(counting(3).view(torch.uint16)),
        "noted_parameter": with_note(torch.nn.Parameter(counting(4))),
        "subclass": counting(5).as_subclass(Tagged),
    }


def exotics():
    scales, zero_points = torch.tensor([0.5, 0.25]), torch.tensor([0, 1])
    return {
        "sparse": torch.eye(3).to_sparse(),
        "meta": torch.empty(2, 3, device="meta"),
        "quantized": torch.quantize_per_channel(counting(2, 3), scales, zero_points, 0, torch.qint8),
        "nine_axes": counting(*[1] * 8, 2),
    }


class Stage(enum.Enum):
    OPTIMIZER = 1


@dataclasses.dataclass
class Fragment:
    numel: int

    @dataclasses.dataclass(slots=True)
    class Slotted:
        start: int


class NeedsKeywords:
    def __new__(cls, *, size):
        instance = super().__new__(cls)
        instance.size = size
        return instance

    def __getnewargs_ex__(self):
        return (), {"size": self.size}

    def __getstate__(self):
        return None


def set_value(instance, state):
    instance.value = state


class NeedsSetter:
    def __reduce__(self):
        return NeedsSetter, (), [7], None, None, set_value


def foreign():
    """Objects that only a full unpickler loads."""
    return {
        "args": argparse.Namespace(hidden=48, weight=torch.tensor(0.5)),
        "classes": [Stage.OPTIMIZER, Fragment(3), Fragment.Slotted(4), NeedsKeywords(size=5)],
        "library": [collections.deque([1, 2]), collections.defaultdict(list, a=[1]), frozenset([1]), range(3)],
        "more": [slice(1, 2), pathlib.PurePosixPath("a/b"), io.BytesIO(b"abc"), b"", b"\xff" * 300, 2**3000],
        "numpy": [np.arange(6).reshape(2, 3), np.float32(0.5)],
        "random": random.Random(0).getstate()[1][:8],
    }


def cycles():
    through_list, through_instance, inner = [], argparse.Namespace(), []
    through_list.append(through_list)
    through_instance.self = through_instance
    through_tuple = (inner, counting(1))
    inner.append(through_tuple)
    return {"list": through_list, "instance": through_instance, "tuple": through_tuple, "inner": inner}


def saved(content, *, legacy=False, protocol=2):
    stream = io.BytesIO()
    torch.save(content, stream, pickle_protocol=protocol, _use_new_zipfile_serialization=not legacy)
    return stream.getvalue()


def records(archive):
    with zipfile.ZipFile(io.BytesIO(archive)) as opened:
        return {name: opened.read(name) for name in opened.namelist()}


def packed(contents, method=zipfile.ZIP_STORED, *, zip64=False, comment=b""):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", method) as archive:
        archive.comment = comment
        for name, data in contents.items():
            with archive.open(name, "w", force_zip64=zip64) as record:
                record.write(data)
    return stream.getvalue()
