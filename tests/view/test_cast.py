"""dtype= against Tensor.to, and the devices that kernels run on."""

import itertools
from pathlib import Path

import pytest
import torch

from support.models import Gpt, noise, shard_name
from support.mounts import contents
from support.trees import assert_same, load

TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
NANS = {"fp32": (torch.int32, 0x7FC00000), "fp16": (torch.int16, 0x7E00), "bf16": (torch.int16, 0x7FC0)}
PAIRS = list(itertools.permutations(TYPES, 2))
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def cast(state, dtype):
    shard = state["module"].copy()
    shard.update((name, tensor.to(dtype)) for name, tensor in state["module"].items())
    return state | {"module": shard}


@pytest.mark.parametrize(("stored", "wanted"), [*PAIRS, ("fp16", "fp16")])
def test_cast_while_resharding(ckptfs, tmp_path, stored, wanted):
    model = Gpt(dtype=TYPES[stored], vocab=67, vocab_multiple=8)
    mount = ckptfs.mount(model.save(tmp_path, 4), vocab=67, vocab_multiple=8)
    for mp in (1, 4, 6):
        for rank in range(mp):
            got = load(mount / f"mp{mp}-{wanted}" / shard_name(rank))
            assert_same(got, cast(model.state(mp, rank), TYPES[wanted]))


def hard_values(dtype):
    """Every 16-bit pattern; for fp32, every high half with the low halves on and beside each rounding tie."""
    halves = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32)
    if dtype != torch.float32:
        return halves.to(torch.int16).view(dtype)
    ties = [0x1000, 0x2000, 0x3000, 0x4000, 0x8000, 0xF000]
    lows = torch.tensor([0, 1, *(tie + step for tie in ties for step in (-1, 0, 1))], dtype=torch.int32)
    return (halves.unsqueeze(1) << 16 | lows).flatten().view(dtype)


@pytest.mark.parametrize(("stored", "wanted"), PAIRS)
def test_infinities_subnormals_ties_and_nans(ckptfs, tmp_path, stored, wanted):
    name, values = "word_embeddings.weight", hard_values(TYPES[stored]).view(-1, 64)
    model = Gpt(layers=1, hidden=64, heads=4, dtype=TYPES[stored])
    model.weights[name] = values
    got = load(ckptfs.mount(model.save(tmp_path, 2), mp=1, dtype=wanted) / shard_name(0))["module"][name]

    want = values.to(TYPES[wanted])
    bits, canonical_nan = NANS[wanted]
    want.view(bits)[values.isnan()] = canonical_nan
    assert_same(got, want)


def test_only_the_models_floats_are_cast(ckptfs, tmp_path):
    model = Gpt(dtype=torch.float32, extra={"loss_history": noise("losses", 5)})
    model.weights["position_ids"] = torch.arange(8)
    state = load(ckptfs.mount(model.save(tmp_path, 2), dtype="bf16", unknown="replicate") / shard_name(1))
    want = cast(model.state(2, 1), torch.bfloat16)
    want["module"]["position_ids"] = torch.arange(8)
    assert_same(state, want)


def test_auto_goes_on_with_the_cpu_and_says_so_at_most_once(ckptfs, tmp_path):
    source = Gpt().save(tmp_path, 4)
    cpu = ckptfs.mount(source, mp=3, dtype="bf16", device="cpu", cache="off")
    auto = ckptfs.mount(source, mp=3, dtype="bf16", device="auto", cache="off", env=NO_GPU)
    assert contents(auto) == contents(cpu)
    assert auto.stats()["device"] == cpu.stats()["device"] == "cpu"
    assert len(auto.log().splitlines()) - len(cpu.log().splitlines()) in (0, 1)


@pytest.mark.parametrize("device", ["cuda", "cuda:1"])
def test_cuda_with_no_gpu_is_refused(ckptfs, tmp_path, device):
    ckptfs.refuses(Gpt().save(tmp_path, 2), "device=cpu", mp=1, device=device, env=NO_GPU)


def test_an_unknown_device_is_a_wrong_call(ckptfs, tmp_path):
    ckptfs.refuses(Gpt().save(tmp_path, 2), "tpu", "cuda", status=2, mp=1, device="tpu")


@pytest.mark.gpu
@pytest.mark.skipif(not Path("/dev/nvidiactl").exists(), reason="no NVIDIA GPU")
@pytest.mark.parametrize("view", ["mp1", "mp6", "mp3-bf16", "mp1-int8", "mp6-row8", "mp2-row4"])
def test_cuda_gives_the_cpus_bytes(ckptfs, tmp_path, view):
    source = Gpt(hidden=192).save(tmp_path, 4)
    cuda, cpu = (ckptfs.mount(source, device=device, cache="off") for device in ("cuda", "cpu"))
    assert contents(cuda / view) == contents(cpu / view)
    assert cuda.stats()["device"].startswith("cuda")
