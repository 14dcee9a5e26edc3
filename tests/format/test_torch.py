"""torch, zipfile and unzip judge a torch.save file that was read and written again."""

import copyreg
import io
import pickle
import pickletools
import struct
import subprocess
import zipfile

import pytest
import torch

from format import samples
from format.driver import Rewriter
from format.samples import counting, packed, records, saved
from support.trees import assert_same, load, shares_storage

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
every_protocol = pytest.mark.parametrize("protocol", [2, 3, 4, 5])
both_formats = pytest.mark.parametrize("legacy", [False, True], ids=["zip", "legacy"])


@pytest.fixture
def rewrite(tmp_path):
    return Rewriter(tmp_path)


def assert_sound_archive(path):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    subprocess.run(["unzip", "-tqq", path], check=True)


@every_protocol
@both_formats
def test_objects_pass_through(rewrite, protocol, legacy):
    content = samples.plain() | samples.foreign()
    got = load(rewrite(saved(content, legacy=legacy, protocol=protocol)))
    assert_same(got, content)
    assert got["state_dict"]._metadata == content["state_dict"]._metadata
    assert got["parameter"].requires_grad


@pytest.mark.parametrize("how", [{"weights_only": True}, {"mmap": True}], ids=str)
def test_every_way_of_loading(rewrite, how):
    assert_same(load(rewrite(saved(samples.plain())), **how), samples.plain())


def test_no_global_is_added(rewrite):
    def globals_in(archive):
        opcodes = pickletools.genops(records(archive)["archive/data.pkl"])
        return {argument for opcode, argument, _ in opcodes if opcode.name == "GLOBAL"}

    source = saved([samples.plain(), samples.spellings(), samples.exotics(), samples.foreign()])
    assert globals_in(rewrite(source).read_bytes()) == globals_in(source)


@both_formats
def test_views_keep_their_sharing(rewrite, legacy):
    want = samples.views()
    got = load(rewrite(saved(want, legacy=legacy)))
    assert got["same"] is got["flat"]
    for name, tensor in want.items():
        assert (got[name].stride(), got[name].storage_offset()) == (tensor.stride(), tensor.storage_offset())
        assert shares_storage(got[name], got["flat"]) == (name != "empty")


@every_protocol
def test_every_spelling_of_a_tensor(rewrite, protocol):
    want = samples.spellings()
    got = load(rewrite(saved(want, protocol=protocol)))
    assert_same(got, want)
    assert got["conjugate"].is_conj() and got["needs_grad"].requires_grad
    for name in ("noted", "noted_untyped", "noted_parameter"):
        assert got[name].note == want[name].note
    want |= {f"untyped.{name}": tensor for name, tensor in want["untyped"].items()}
    del want["untyped"]
    described = {
        name: f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}" for name, tensor in want.items()
    }
    assert rewrite.tensors == described


def test_exotic_tensors_pass_through_uncut(rewrite):
    want = samples.exotics()
    got = load(rewrite(saved(want)), weights_only=True, map_location=None)
    assert rewrite.tensors == dict.fromkeys(want, "exotic")
    assert got["sparse"].is_sparse and torch.equal(got["sparse"].to_dense(), torch.eye(3))
    assert got["meta"].is_meta and got["meta"].shape == (2, 3)
    assert got["quantized"].is_quantized and torch.equal(got["quantized"].dequantize(), counting(2, 3))
    assert_same(got["nine_axes"], want["nine_axes"])


@every_protocol
def test_cycles_survive(rewrite, protocol):
    got = load(rewrite(saved(samples.cycles(), protocol=protocol)))
    assert got["list"][0] is got["list"]
    assert got["instance"].self is got["instance"]
    assert got["tuple"][0] is got["inner"] and got["inner"][0] is got["tuple"]


def test_state_setters_and_extension_codes(rewrite):
    copyreg.add_extension("format.samples", "Fragment", 70000)
    try:
        setter, fragment = load(rewrite(saved([samples.NeedsSetter(), samples.Fragment(3)])))
    finally:
        copyreg.remove_extension("format.samples", "Fragment", 70000)
    assert (setter.value, fragment) == ([7], samples.Fragment(3))


@both_formats
def test_whole_modules(rewrite, legacy):
    module = torch.nn.Linear(3, 2)
    assert_same(load(rewrite(saved(module, legacy=legacy))).state_dict(), module.state_dict())


def test_legacy_views_of_storages(rewrite):
    class Part:
        def __init__(self, *view):
            self.view = view or None

    class Tensor:
        def __init__(self, *arguments):
            self.arguments = arguments

        def __reduce__(self):
            return torch._utils._rebuild_tensor, self.arguments

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return ("storage", torch.FloatStorage, "1", "cuda:3", 8, value.view) if isinstance(value, Part) else None

    stream = io.BytesIO()
    tensors = [Tensor(Part(), 0, (8,), (1,)), Tensor(Part("2", 3, 4), 1, (2,), (2,))]
    for part in (torch.serialization.MAGIC_NUMBER, 1001, {}, tensors, ["1"]):
        Pickler(stream, 2).dump(part)
    whole, part = load(rewrite(stream.getvalue() + struct.pack("<q8f", 8, *range(8))), map_location=None)
    assert part.tolist() == [4, 6] and shares_storage(whole, part)


def test_bytes_depend_on_content_alone(rewrite, tmp_path):
    content = samples.plain()
    source = saved(content)
    unpacked = records(source)
    torch.save(content, tmp_path / "named.pt")
    for name, data in unpacked.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    subprocess.run(["zip", "-qr", "-fz", "repacked.zip", "archive"], cwd=tmp_path, check=True)
    variants = [
        tmp_path / "named.pt",
        tmp_path / "repacked.zip",
        saved(content, legacy=True),
        packed(unpacked, zipfile.ZIP_DEFLATED),
        packed(dict(reversed(unpacked.items())), zip64=True, comment=b"PK\5\6 is no end record here"),
        packed({"__MACOSX/._archive": b"", **unpacked}),
        rewrite(source),
    ]
    want = rewrite(source).read_bytes()
    for index, variant in enumerate(variants):
        assert rewrite(variant).read_bytes() == want, index


def test_archive_is_sound_and_aligned(rewrite):
    target = rewrite(saved(samples.plain()))
    assert_sound_archive(target)
    assert not any("format_version" in name for name in records(target.read_bytes()))
    for name, tensor in load(target, map_location="meta")["dtypes"].items():
        offset = tensor.untyped_storage()._checkpoint_offset
        assert offset % 64 == 0, name
        assert target.read_bytes()[offset : offset + 64] == bytes(index % 3 == 0 for index in range(64)), name


def test_crc_off_changes_only_the_crcs(rewrite):
    source = saved(samples.views())
    on, off = rewrite(source), rewrite(source, "crc=off")
    assert all(b in (a, 0) for a, b in zip(on.read_bytes(), off.read_bytes(), strict=True))
    assert zipfile.ZipFile(off).getinfo("archive/data/0").CRC == 0
    assert_same(load(off), samples.views())
    assert rewrite(off).read_bytes() == on.read_bytes()


def test_more_records_than_plain_zip_counts(rewrite):
    count = 66000
    header = b"\x80\x02(X\7\0\0\0storageq\0ctorch\nByteStorage\nq\1X\3\0\0\0cpuq\0021("
    ids = b"".join(b"(h\0h\1X\5\0\0\0%05dh\2K\1tQ" % key for key in range(count))
    data = {f"a/data/{key:05}": bytes([key % 256]) for key in range(count)}
    target = rewrite(packed({"a/data.pkl": header + ids + b"t.", **data}))
    subprocess.run(["unzip", "-tqq", target], check=True)
    reader = torch._C.PyTorchFileReader(str(target))
    assert len(reader.get_all_records()) == count + 3
    assert reader.get_record(f"data/{count - 1}") == bytes([(count - 1) % 256])


def test_a_record_past_4_gib(rewrite, tmp_path):
    size = 2**32 + 64
    source = tmp_path / "huge.pt"
    with torch.serialization.skip_data():
        torch.save([torch.empty(size, dtype=torch.uint8), torch.empty(3)], source)
    huge, after = (tensor.untyped_storage()._checkpoint_offset for tensor in load(source, map_location="meta"))
    with source.open("r+b") as file:
        for offset, data in ((huge + size - 2, b"\7\11"), (after, struct.pack("<3f", 0, 1, 2))):
            file.seek(offset)
            file.write(data)
    target = rewrite(source, "crc=off")
    huge, after = load(target, mmap=True)
    assert (len(huge), huge[-3:].tolist(), after.tolist()) == (size, [0, 7, 9], [0, 1, 2])
    assert zipfile.ZipFile(target).getinfo("archive/data/0").file_size == size
