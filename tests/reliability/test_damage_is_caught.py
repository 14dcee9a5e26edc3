"""A flipped bit in any record of a source never reaches a reader under a valid CRC."""

import io
import shutil
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from format.samples import packed
from format.samples import records as contents_of
from optimizer.made_up import Training, save
from support.damage import flip, flipped, records, storages
from support.models import Gpt, save_files, shard_name
from support.mounts import contents, listing

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

MODEL = Gpt(layers=1, hidden=16, heads=4, vocab=32)


def ranks(tag):
    MODEL.save(tag, 2)


def transposed(tag):
    states = MODEL.states(1)
    states[0]["module"] = {name: whole.t().contiguous().t() for name, whole in states[0]["module"].items()}
    save_files(tag, states)


def deflated(tag):
    path = MODEL.save(tag, 1) / shard_name(0)
    path.write_bytes(packed(contents_of(path.read_bytes()), zipfile.ZIP_DEFLATED))


def zero2(tag):
    save(tag, Training(MODEL).zero_files(1, 2))


def zero3(tag):
    save(tag, Training(MODEL).zero_files(1, 2, stage=3))


def distributed(tag):
    dcp.save(MODEL.state(1, 0), checkpoint_id=tag)


def llama(tag):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, architectures=["LlamaForCausalLM"], **sizes))
    model.config.save_pretrained(tag)
    torch.save(model.state_dict(), tag / "pytorch_model.bin")


def run_of(root, layout):
    (root / "step1").mkdir(parents=True)
    layout(root / "step1")
    (root / "latest").write_text("step1")
    return root


def words(options):
    return ",".join(f"{key}={value}" for key, value in options.items())


def cases(*rows):
    return pytest.mark.parametrize(
        ("layout", "options"), rows, ids=[f"{layout.__name__} {words(options)}" for layout, options in rows]
    )


@cases(
    (ranks, {"mp": 4}),
    (ranks, {"mp": 4, "dtype": "bf16", "crc": "off", "replicas": "mean"}),
    (ranks, {"mp": 1, "quant": "int8", "vocab": 18, "vocab_multiple": 1}),
    (transposed, {"mp": 2}),
    (deflated, {"mp": 2}),
    (zero2, {"mp": 2, "dp": 3}),
    (zero2, {"mp": 1}),
    (zero3, {"mp": 2, "optimizer": "drop"}),
    (distributed, {"mp": 2}),
    (llama, {"as": "hf"}),
)
def test_export_stops_at_every_record_that_it_uses(ckptfs, tmp_path, layout, options):
    source, target = run_of(tmp_path / "run", layout), tmp_path / "out"
    sound = contents(ckptfs.export(source, **options))
    refused = 0
    for record in storages(source):
        with flipped(record):
            result = ckptfs.run("export", source, target, *ckptfs.options(**options), status=None)
        written = contents(target) if target.exists() else {}
        if result.returncode:
            refused += 1
            assert record.path.name in result.stderr and "is damaged" in result.stderr, (record, result.stderr)
            assert "latest" not in written and written.items() <= sound.items(), record
        else:
            assert written == sound, record  # a replica, or state that the view drops
        shutil.rmtree(target, ignore_errors=True)
    assert refused >= 4


def test_export_checks_the_source_of_files_that_are_cached_or_already_there(ckptfs, tmp_path):
    source = run_of(tmp_path / "run", ranks)
    options = ckptfs.options(mp=4, dtype="bf16", cache="all")
    ckptfs.run("export", source, tmp_path / "sound", *options)
    flip(storages(source)[0])
    assert "is damaged" in ckptfs.run("export", source, tmp_path / "sound", *options, status=1).stderr

    # Each rank of a mount reads half of the record, so the damage gets into the cache and into a copy.
    with ckptfs.mount(source, mp=4, dtype="bf16", cache="all") as mount:
        shutil.copytree(mount / "step1", tmp_path / "copy/step1")
    for target in ("copy", "new"):
        assert "is damaged" in ckptfs.run("export", source, tmp_path / target, *options, status=1).stderr
        assert "latest" not in listing(tmp_path / target)
    assert "is damaged" in ckptfs.run("warm", source, *options, status=1).stderr


def test_a_divided_export_of_damage_is_never_completed(ckptfs, tmp_path):
    source, target = run_of(tmp_path / "run", ranks), tmp_path / "out"
    flip(storages(source)[0])  # the first half of the vocabulary, which two ranks share
    for rank in range(4):
        launcher = {"RANK": str(rank), "WORLD_SIZE": "4"}
        ckptfs.run("export", source, target, *ckptfs.options(mp=4), status=None, env=launcher)
    assert [name for name in listing(target) if name[0] != "."] == [f"step1/{shard_name(rank)}" for rank in (2, 3)]


@pytest.mark.parametrize("packing", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED], ids=["stored", "deflated"])
@pytest.mark.parametrize("command", ["export", "warm"])
def test_files_that_pass_through_are_checked(ckptfs, tmp_path, command, packing):
    source = run_of(tmp_path / "run", ranks)
    path = source / "averaged"
    torch.save({"weight": torch.randn(1 << 20), "bias": torch.randn(99)}, path)
    path.write_bytes(packed(contents_of(path.read_bytes()), packing))
    call = [command, source, *[tmp_path / "out"] * (command == "export"), *ckptfs.options(mp=1)]
    for record in records(path):
        if "/data/" in record.name or record.name.endswith("data.pkl"):
            with flipped(record):
                assert f"{record.name} of averaged is damaged" in ckptfs.run(*call, status=1).stderr
    ckptfs.run(*call)


def test_an_archive_that_is_cut_off_passes_through_only_as_a_leftover(ckptfs, tmp_path):
    source = run_of(tmp_path / "run", ranks)
    (source / "notes.zip").write_bytes(packed({"notes.txt": b"text"})[:-9])
    (source / "ema.pt.tmp").write_bytes((source / "step1" / shard_name(0)).read_bytes()[:-9])
    call = ["export", source, tmp_path / "out", *ckptfs.options(mp=1)]
    said = ckptfs.run(*call).stderr
    assert "ema.pt.tmp is cut off" in said and "notes.zip" not in said
    (source / "ema.pt.tmp").rename(source / "ema.pt")
    assert "ema.pt is cut off" in ckptfs.run(*call[:2], tmp_path / "new", *call[3:], status=1).stderr


@pytest.mark.parametrize("command", ["export", "warm"])
def test_a_safetensors_file_passes_through_whatever_its_types_but_not_cut_off(ckptfs, tmp_path, command):
    source = run_of(tmp_path / "run", ranks)
    path = source / "ema.safetensors"
    save_file({"weight": torch.ones(100)}, path)
    whole = path.read_bytes().replace(b'"F32"', b'"X32"')
    call = [command, source, *[tmp_path / "out"] * (command == "export"), *ckptfs.options(mp=1)]
    path.write_bytes(whole[:-1])
    assert "ema.safetensors is cut off" in ckptfs.run(*call, status=1).stderr
    path.write_bytes(whole)
    ckptfs.run(*call)


@pytest.mark.parametrize("layout", [ranks, deflated, zero2, zero3, distributed, llama], ids=lambda f: f.__name__)
def test_verify_names_every_damaged_record(ckptfs, tmp_path, layout):
    sound = run_of(tmp_path / "run", layout)
    damaged = shutil.copytree(sound, tmp_path / "damaged")
    everything = storages(damaged)
    with flipped(*everything):
        alone = ckptfs.run("verify", damaged, status=1).stdout.splitlines()
        compared = ckptfs.run("verify", sound, damaged, "-o", "optimizer=keep", status=1).stdout.splitlines()
    assert len(alone) - 1 == sum("is damaged" in line for line in alone) == len(everything), alone
    assert sum(line.startswith("in B, ") and "is damaged" in line for line in compared) == len(everything)
    assert not any(line.startswith("in A, ") for line in compared)


def read_directory_first(path):
    """As torch.load does."""
    zipfile.ZipFile(path).close()
    return path.read_bytes()


@pytest.mark.parametrize("read", [read_directory_first, lambda path: path.read_bytes()], ids=["load", "copy"])
@cases(
    (ranks, {"mp": 1}),
    (ranks, {"mp": 2, "dtype": "bf16"}),
    (transposed, {"mp": 1}),
    (deflated, {"mp": 4}),
    (zero3, {"mp": 1, "optimizer": "drop"}),
    (distributed, {"mp": 1, "dtype": "bf16"}),
    (llama, {"as": "megatron", "mp": 1}),
)
def test_a_mount_never_hides_damage_in_a_record_that_a_file_covers(ckptfs, tmp_path, layout, options, read):
    root = tmp_path / "run"
    (root / "sound").mkdir(parents=True)
    layout(root / "sound")
    count = len(storages(root / "sound"))
    for index in range(count):
        flip(storages(shutil.copytree(root / "sound", root / f"damaged{index}"))[index])

    for _ in ("first mount", "with what that left in the cache"):
        with ckptfs.mount(root, **options) as mount:
            sound = {name: data for name, data in contents(mount / "sound").items() if name.endswith(".pt")}
            caught = 0
            for index in range(count):
                for name, expected in sound.items():
                    try:
                        got = read(mount / f"damaged{index}" / name)
                    except (OSError, zipfile.BadZipFile):
                        caught += 1
                        continue
                    if got != expected:
                        assert zipfile.ZipFile(io.BytesIO(got)).testzip(), (index, name)
                        caught += 1
            assert caught >= 4
