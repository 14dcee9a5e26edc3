"""What a shard holds besides its weights, and what it must not hold."""

import io
import random
import zipfile
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import PurePosixPath

import numpy as np
import pytest
import torch

from support.models import Gpt, noise, save_files, shard_name
from support.trees import assert_same, load, shares_storage


def stored_bytes(path):
    with zipfile.ZipFile(path) as archive:
        return sum(record.file_size for record in archive.infolist() if "/data/" in record.filename)


@pytest.mark.parametrize(("saved", "mp"), [(1, 4), (4, 1), (4, 6)])
def test_a_shard_holds_its_own_bytes_alone(ckptfs, tmp_path, saved, mp):
    model = Gpt()
    mount = ckptfs.mount(model.save(tmp_path, saved), mp=mp)
    for rank in range(mp):
        assert stored_bytes(mount / shard_name(rank)) == sum(t.nbytes for t in model.shard(mp, rank).values())


@pytest.mark.parametrize("options", [{"mp": 1}, {"mp": 3}, {"mp": 3, "dtype": "fp32"}], ids=str)
def test_tied_weights_stay_tied(ckptfs, tmp_path, options):
    path = ckptfs.mount(Gpt(head="tied").save(tmp_path, 2), **options) / shard_name(0)
    shard = load(path)["module"]
    assert shares_storage(shard["final_linear.weight"], shard["word_embeddings.weight"])
    assert stored_bytes(path) == sum(t.nbytes for name, t in shard.items() if name != "final_linear.weight")


def test_equal_weights_that_were_apart_stay_apart(ckptfs, tmp_path):
    model = Gpt(head="untied")
    model.weights["final_linear.weight"] = model.weights["word_embeddings.weight"]
    shard = load(ckptfs.mount(model.save(tmp_path, 2), mp=3) / shard_name(0))["module"]
    assert not shares_storage(shard["final_linear.weight"], shard["word_embeddings.weight"])


@pytest.mark.parametrize("protocol", [2, 5])
def test_other_objects_pass_through(ckptfs, tmp_path, protocol):
    model = Gpt()
    model.extra = {
        "args": Namespace(lr=3e-4, data=[PurePosixPath("corpus")], params_dtype=torch.float16),
        "lr_scheduler": {"last_batch_iteration": 99, "best": float("inf"), "worst": float("nan"), "zero": -0.0},
        "numbers": [0, -1, 255, 65536, -(1 << 31), 1 << 31, 1 << 63, -(1 << 3000), 1 + 2j, True, None],
        "text": ["", "naïve ☃", "\udc80", "x" * 300, b"", b"\x80\xff", bytearray(b"ab")],
        "containers": [(), (1,), {2}, frozenset({3}), deque([4]), Counter("aab"), defaultdict(list, a=[5]), range(6)],
        "keys": {1: "int", (2, 3): "tuple", None: "none"},
        "torch": [torch.Size([2, 3]), torch.device("cuda:1"), torch.bfloat16],
        "tensors": [torch.tensor(7), torch.empty(0, 3), torch.tensor([True, False]), noise("x", 4, 6)[1:, ::2]],
        "float8": noise("float8", 5).to(torch.float8_e4m3fn),
        "numpy": [np.arange(6).reshape(2, 3), np.float32(1.5)],
        "stream": io.BytesIO(b"abc"),
    }
    model.assert_shards(ckptfs.mount(model.save(tmp_path, 2, pickle_protocol=protocol), mp=3), 3)


def test_sharing_and_cycles_survive(ckptfs, tmp_path):
    ring, buffer = [], noise("buffer", 10)
    ring.append(ring)
    model = Gpt(extra={"ring": ring, "same ring": ring, "a": buffer, "same a": buffer, "part of a": buffer[2:5]})
    state = load(ckptfs.mount(model.save(tmp_path, 2), mp=3) / shard_name(2))
    assert state["ring"][0] is state["ring"] is state["same ring"]
    assert state["a"] is state["same a"]
    assert shares_storage(state["a"], state["part of a"])
    assert_same(state["part of a"], buffer[2:5])


def test_parameters_and_module_metadata_survive(ckptfs, tmp_path):
    model = Gpt()
    metadata = OrderedDict({"": {"version": 1}})

    def state(mp, rank):
        shard = OrderedDict((name, torch.nn.Parameter(tensor)) for name, tensor in model.shard(mp, rank).items())
        shard["word_embeddings.weight"].tensor_model_parallel = True
        shard._metadata = metadata
        return model.state(mp, rank) | {"module": shard}

    got = load(ckptfs.mount(save_files(tmp_path, [state(2, 0), state(2, 1)]), mp=3) / shard_name(1))
    assert_same(got, state(3, 1))
    assert got["module"]._metadata == metadata
    assert got["module"]["word_embeddings.weight"].tensor_model_parallel is True
    assert all(parameter.requires_grad for parameter in got["module"].values())


def test_rng_state_may_differ_and_comes_whole_from_one_rank(ckptfs, tmp_path):
    generators = [
        {
            "random_rng_state": random.Random(rank).getstate(),
            "np_rng_state": np.random.RandomState(rank).get_state(),
            "torch_rng_state": torch.Generator().manual_seed(rank).get_state(),
            "cuda_rng_state": torch.full([16], rank, dtype=torch.uint8),
            "rng_tracker_states": {"model-parallel-rng": torch.full([16], rank, dtype=torch.uint8)},
        }
        for rank in range(2)
    ]
    source = save_files(tmp_path, (state | rng for state, rng in zip(Gpt().states(2), generators)))
    mount = ckptfs.mount(source)
    for mp in (2, 3):
        for rank in range(mp):
            state = load(mount / f"mp{mp}" / shard_name(rank))
            origin = state["cuda_rng_state"][0].item()
            assert mp != 2 or origin == rank
            assert_same({key: state[key] for key in generators[0]}, generators[origin])


def test_nothing_in_a_pickle_is_run(ckptfs, tmp_path):
    witness = tmp_path / "witness"

    class MakesAFile:
        def __reduce__(self):
            return open, (str(witness), "w")

    mount = ckptfs.mount(Gpt(extra={"hook": MakesAFile()}).save(tmp_path / "source", 2), mp=1)
    assert bytes(witness) in (mount / shard_name(0)).read_bytes()
    assert not witness.exists()


def test_optimizer_drop_leaves_the_weights(ckptfs, tmp_path):
    model = Gpt()
    optimizer = {"state": {0: {"exp_avg": noise("no such shape", 17)}}, "param_groups": [{"params": [0]}]}
    source = save_files(tmp_path, (state | {"optimizer": optimizer} for state in model.states(2)))
    ckptfs.refuses(source, "optimizer=drop", mp=3)
    state = load(ckptfs.mount(source, mp=3, optimizer="drop") / shard_name(2))
    assert state.pop("optimizer", None) is None
    assert_same(state, model.state(3, 2))
