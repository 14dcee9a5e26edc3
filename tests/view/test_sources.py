"""The forms a source takes: folders, tags, descriptors, and each way that torch writes a file."""

import json
import subprocess
import zipfile

import pytest
import torch

from support.judges import deepspeed_load
from support.models import Gpt, save_files, shard_name
from support.mounts import contents, listing
from support.trees import assert_same, load


def test_a_folder_of_shards_shows_only_the_new_ones(ckptfs, tmp_path):
    mount = ckptfs.mount(Gpt().save(tmp_path, 4), mp=2)
    assert listing(mount) == [shard_name(0), shard_name(1)]
    assert not (mount / shard_name(2)).exists()


@pytest.mark.parametrize(
    ("tracker", "tag"),
    [
        ("latest", "global_step100"),
        ("latest_checkpointed_iteration.txt", "100"),
        ("latest_checkpointed_iteration.txt", "release"),
    ],
)
def test_a_root_with_a_tracker(ckptfs, tmp_path, tracker, tag):
    model = Gpt()
    mount = ckptfs.mount(model.save_tag(tmp_path, 2, tag, tracker), mp=3)
    assert listing(mount) == sorted([tracker, *(f"{tag}/{shard_name(rank)}" for rank in range(3))])
    assert (mount / tracker).read_text() == tag
    model.assert_shards(mount / tag, 3)


def test_both_trackers_as_megatron_on_deepspeed_writes_them(ckptfs, tmp_path):
    model = Gpt(version=3)
    (model.save_tag(tmp_path, 2, "global_step100") / "latest_checkpointed_iteration.txt").write_text("100")
    model.assert_shards(ckptfs.mount(tmp_path, mp=3) / "global_step100", 3)


def test_every_tag_is_resharded_from_its_own_size(ckptfs, tmp_path):
    old, new = Gpt(seed=1), Gpt(seed=2)
    old.save_tag(tmp_path, 4, "global_step1")
    new.save_tag(tmp_path, 2, "global_step2")
    mount = ckptfs.mount(tmp_path, mp=3)
    old.assert_shards(mount / "global_step1", 3)
    new.assert_shards(mount / "global_step2", 3)


def test_other_files_pass_through(ckptfs, tmp_path):
    Gpt().save_tag(tmp_path, 2, "step")
    others = {"notes.txt": b"lr 3e-4\n", "step/empty": b"", "tokenizer/merges.bin": bytes(range(256)) * 999}
    (tmp_path / "tokenizer").mkdir()
    for name, data in others.items():
        (tmp_path / name).write_bytes(data)
    seen = contents(ckptfs.mount(tmp_path, mp=1))
    assert seen.keys() == {*others, "latest", f"step/{shard_name(0)}"}
    assert {name: seen[name] for name in others} == others


def test_the_source_is_left_as_it_was(ckptfs, tmp_path):
    before = contents(Gpt().save_tag(tmp_path, 2))
    with ckptfs.mount(tmp_path, mp=3, dtype="bf16") as mount:
        contents(mount)
    assert contents(tmp_path) == before


def describe(folder, names, version):
    descriptor = {"type": "Megatron", "checkpoints": names, "version": version, "mp_size": len(names)}
    path = folder / "checkpoints.json"
    path.write_text(json.dumps(descriptor))
    return path


@pytest.mark.parametrize("version", [0, 1.0, 2.0])
@pytest.mark.parametrize("absolute", [True, False])
def test_a_descriptor_gives_the_shards_and_their_version(ckptfs, tmp_path, version, absolute):
    model = Gpt(version=version)
    save_files(tmp_path, ({"module": model.shard(2, rank)} for rank in range(2)))
    names = [str(tmp_path / shard_name(rank)) if absolute else shard_name(rank) for rank in range(2)]
    mount = ckptfs.mount(describe(tmp_path, names, version), mp=3)

    seen = json.loads((mount / "checkpoints.json").read_text())
    paths = [str(mount / shard_name(rank)) for rank in range(3)]
    assert seen == {"type": "Megatron", "checkpoints": paths, "version": version, "mp_size": 3}
    for rank in range(3):
        assert_same(deepspeed_load(mount, 3, rank, version)[0], {"module": model.shard(3, rank)})


def test_a_descriptor_orders_files_of_any_name(ckptfs, tmp_path):
    model = Gpt(version=2.0)
    names = [str(tmp_path / name) for name in ("zebra.pt", "ant.pt")]
    for rank, name in enumerate(names):
        torch.save(model.state(2, rank), name)
    mount = ckptfs.mount(describe(tmp_path, names, 2.0), mp=3)
    paths = json.loads((mount / "checkpoints.json").read_text())["checkpoints"]
    assert_same([load(path) for path in paths], model.states(3))


def repack(path, method):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in records.items():
            with archive.open(name, "w", force_zip64=True) as record:
                record.write(data)


def rezip(path):
    """As a person would after looking inside: with deflate, folder entries and another order."""
    unpacked = path.parent / "unpacked" / path.name
    unpacked.mkdir(parents=True)
    subprocess.run(["unzip", "-q", path], cwd=unpacked, check=True)
    path.unlink()
    subprocess.run(["zip", "-q", "-r", "-m", path, "."], cwd=unpacked, check=True)


REPACKERS = {
    "zip64": lambda path: repack(path, zipfile.ZIP_STORED),
    "zip64-deflate": lambda path: repack(path, zipfile.ZIP_DEFLATED),
    "zip -r": rezip,
}


@pytest.mark.parametrize("repacker", REPACKERS)
def test_repacked_archives(ckptfs, tmp_path, repacker):
    model = Gpt()
    model.save(tmp_path, 2)
    for rank in range(2):
        REPACKERS[repacker](tmp_path / shard_name(rank))
    model.assert_shards(ckptfs.mount(tmp_path, mp=3), 3, mmap=True)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_pickle_protocols_in_both_formats(ckptfs, tmp_path, protocol, zipped):
    model = Gpt(extra={"blob": b"\x00\xff", "seen": {1, 2}, "big": 1 << 70})
    model.save(tmp_path, 3, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    model.assert_shards(ckptfs.mount(tmp_path, mp=2), 2)


def test_a_source_with_no_crcs_gets_true_ones(ckptfs, tmp_path):
    model = Gpt()
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        model.save(tmp_path, 2)
    mount = ckptfs.mount(tmp_path, mp=1)
    model.assert_shards(mount, 1)
    with zipfile.ZipFile(mount / shard_name(0)) as archive:
        assert archive.testzip() is None


def test_shards_saved_on_gpus_load_anywhere(ckptfs, tmp_path, monkeypatch):
    model = Gpt()
    with monkeypatch.context() as patch:
        for rank, state in enumerate(model.states(2)):
            patch.setattr(torch.serialization, "location_tag", lambda _, rank=rank: f"cuda:{rank}")
            torch.save(state, tmp_path / shard_name(rank))
    assert b"cuda:1" in (tmp_path / shard_name(1)).read_bytes()
    model.assert_shards(ckptfs.mount(tmp_path, mp=3), 3, map_location=None)


def transposed(shard):
    return {name: tensor.t().contiguous().t() for name, tensor in shard.items()}


def every_other_element(shard):
    return {name: torch.stack([-tensor, tensor], -1)[..., 1] for name, tensor in shard.items()}


def inside_a_margin(shard):
    return {name: torch.nn.functional.pad(tensor, (3, 2), value=9)[..., 3:-2] for name, tensor in shard.items()}


def one_flat_buffer(shard):
    """As ZeRO leaves a model: each weight a view of one storage."""
    parts = torch.cat([tensor.flatten() for tensor in shard.values()]).split([t.numel() for t in shard.values()])
    return {name: part.view_as(tensor) for (name, tensor), part in zip(shard.items(), parts)}


@pytest.mark.parametrize("arrange", [transposed, every_other_element, inside_a_margin, one_flat_buffer])
@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_strided_views_and_shared_storages(ckptfs, tmp_path, arrange, zipped):
    model = Gpt()
    states = (state | {"module": arrange(state["module"])} for state in model.states(4))
    mount = ckptfs.mount(save_files(tmp_path, states, _use_new_zipfile_serialization=zipped))
    for mp in (1, 6):
        for rank in range(mp):
            assert_same(load(mount / f"mp{mp}" / shard_name(rank)), model.state(mp, rank), ordered=False)


def test_a_zero_stride_repeats_its_row(ckptfs, tmp_path):
    model = Gpt()
    name = "word_embeddings.weight"
    model.weights[name] = model.weights[name][0].expand(model.vocab, -1)
    state = model.state(1, 0)
    state["module"][name] = model.weights[name]
    model.assert_shards(ckptfs.mount(save_files(tmp_path, [state]), mp=3), 3)
