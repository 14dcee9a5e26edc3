"""Copies that should be equal on every rank, and source bytes that fail their CRC."""

import errno
import io
import zipfile

import pytest
import torch

from support.models import Gpt, noise, save_files, shard_name
from support.trees import assert_same, load

NORM = "transformer.layers.1.input_layernorm.weight"


def drifted(model, mp):
    """The last rank's copy of one norm is off in its last element."""
    states = model.states(mp)
    states[-1]["module"][NORM][-1] += 1
    return states


def assert_read_fails(mount, *words):
    with pytest.raises(OSError) as failure:
        (mount / shard_name(0)).read_bytes()
    assert failure.value.errno == errno.EIO
    assert all(word in mount.errors() for word in words), mount.errors()


def test_the_sources_crcs_show_a_difference_at_mount(ckptfs, tmp_path):
    ckptfs.refuses(save_files(tmp_path, drifted(Gpt(), 4)), NORM, "replicas=", mp=2)


@pytest.mark.parametrize("crc", ["on", "off"])
def test_with_no_crcs_a_difference_fails_the_read(ckptfs, tmp_path, crc):
    source = save_files(tmp_path, drifted(Gpt(), 4), _use_new_zipfile_serialization=False)
    assert_read_fails(ckptfs.mount(source, mp=2, crc=crc), NORM, "replicas=")


def test_first_takes_rank_0s_copy(ckptfs, tmp_path):
    model = Gpt()
    model.assert_shards(ckptfs.mount(save_files(tmp_path, drifted(model, 4)), mp=6, replicas="first"), 6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("saved", [2, 3, 4])
def test_mean_averages_in_fp32(ckptfs, tmp_path, dtype, saved):
    model = Gpt(dtype=dtype)
    states = model.states(saved)
    for rank, state in enumerate(states):
        state["module"][NORM] = noise(f"copy {rank}", model.hidden, dtype=dtype)
    for name, whole in model.weights.items():
        if states[0]["module"][name].shape == whole.shape:
            model.weights[name] = (sum(state["module"][name].float() for state in states) / saved).to(dtype)
    model.assert_shards(ckptfs.mount(save_files(tmp_path, states), mp=6, replicas="mean"), 6)


def test_tensors_outside_the_model_are_replicas_too(ckptfs, tmp_path):
    states = [state | {"ema": {"shadow": noise(f"ema {rank}", 8)}} for rank, state in enumerate(Gpt().states(2))]
    source = save_files(tmp_path, states)
    ckptfs.refuses(source, "ema", "replicas=", mp=1)
    assert_same(load(ckptfs.mount(source, mp=3, replicas="first") / shard_name(2))["ema"], states[0]["ema"])


def flip_a_bit(path, inside):
    data = bytearray(path.read_bytes())
    data[data.index(inside) + len(inside) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["attention.dense.weight", "mlp.dense_h_to_4h.weight", "input_layernorm.weight"])
def test_damage_never_gains_a_valid_crc(ckptfs, tmp_path, name):
    """A merge covers each source record whole: the damage is caught, or the merged record fails its own CRC."""
    model = Gpt()
    model.save(tmp_path, 2)
    flip_a_bit(tmp_path / shard_name(0), model.shard(2, 0)[f"transformer.layers.0.{name}"].numpy().tobytes())
    mount = ckptfs.mount(tmp_path, mp=1)
    try:
        data = (mount / shard_name(0)).read_bytes()
    except OSError as failure:
        assert failure.errno == errno.EIO
        assert shard_name(0) in mount.errors()
    else:
        assert zipfile.ZipFile(io.BytesIO(data)).testzip() is not None


def test_a_damaged_pickle_is_refused(ckptfs, tmp_path):
    Gpt(extra={"note": "a remark that no rule reads"}).save(tmp_path, 2)
    flip_a_bit(tmp_path / shard_name(1), b"no rule reads")
    ckptfs.refuses(tmp_path, shard_name(1), "CRC", mp=1)
