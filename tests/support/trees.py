"""Load checkpoints and compare them bit for bit."""

import io
import struct

import numpy as np
import torch


def load(path, **how):
    return torch.load(path, **{"map_location": "cpu", "weights_only": False, **how})


def raw_bytes(tensor):
    """A tensor's elements in row-major order, as a [count, item size] tensor of bytes."""
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.copy_(tensor.detach().reshape(-1))
    return flat.view(torch.uint8).reshape(-1, tensor.element_size())


def assert_same_tensor(got, want, where="tensor"):
    assert (got.dtype, got.shape) == (want.dtype, want.shape), where
    wrong = (raw_bytes(got) != raw_bytes(want)).any(dim=1).nonzero().flatten()
    if len(wrong):
        first = wrong[0].item()
        raise AssertionError(
            f"{where}: {len(wrong)} of {want.numel()} elements of {list(want.shape)} differ; "
            f"element {first} is {got.reshape(-1)[first].item()!r}, not {want.reshape(-1)[first].item()!r}"
        )


def assert_same(got, want, where="checkpoint", *, ordered=True):
    """Two object trees have the same types, keys and bits. With `ordered=False`, dicts may differ in order and type."""

    def same(left, right, step):
        assert_same(left, right, where + step, ordered=ordered)

    if ordered or not (isinstance(got, dict) and isinstance(want, dict)):
        assert type(got) is type(want), where
    if isinstance(want, torch.Tensor):
        assert_same_tensor(got, want, where)
    elif isinstance(want, np.ndarray | np.generic):
        assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes()), where
    elif isinstance(want, dict):
        assert got.keys() == want.keys(), where
        assert not ordered or list(got) == list(want), where
        for key in want:
            same(got[key], want[key], f"[{key!r}]")
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), where
        for index, (left, right) in enumerate(zip(got, want)):
            same(left, right, f"[{index}]")
    elif isinstance(want, float):
        assert struct.pack("d", got) == struct.pack("d", want), f"{where}: {got!r} is not {want!r}"
    elif isinstance(want, io.BytesIO):
        assert got.getvalue() == want.getvalue(), where
    elif got != want:
        assert hasattr(want, "__dict__") and not isinstance(want, type), f"{where}: {got!r} is not {want!r}"
        same(vars(got), vars(want), ".__dict__")


def tensors_in(tree, path=""):
    """Each tensor in nested dicts and lists, with its path."""
    if isinstance(tree, torch.Tensor):
        yield path, tree
    elif isinstance(tree, dict | list | tuple):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from tensors_in(value, f"{path}/{key}")


def shares_storage(left, right):
    return left.untyped_storage().data_ptr() == right.untyped_storage().data_ptr()
