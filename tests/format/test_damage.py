"""Files that must be refused, each with its name, the cause and the way out."""

import gzip
import io
import pickle
import struct
import tarfile
import zipfile

import pytest
import safetensors.torch
import torch

from format.driver import Rewriter
from format.samples import counting, packed, records, saved

CONTENT = {"weight": counting(2, 3)}
ARCHIVE = saved(CONTENT)
LEGACY = saved(CONTENT, legacy=True)
RECORDS = records(ARCHIVE)


@pytest.fixture
def rewrite(tmp_path):
    return Rewriter(tmp_path)


def tar_of(name):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        archive.addfile(tarfile.TarInfo(name))
    return stream.getvalue()


def with_record(name, data):
    return packed(RECORDS | {f"archive/{name}": data})


def with_pickle(old, new):
    assert RECORDS["archive/data.pkl"].count(old) == 1
    return with_record("data.pkl", RECORDS["archive/data.pkl"].replace(old, new))


def with_pickle_entry(offset, number):
    """A deflated archive, with one field of data.pkl's directory entry changed."""
    archive = bytearray(packed(RECORDS, zipfile.ZIP_DEFLATED))
    struct.pack_into("<I", archive, archive.index(b"PK\1\2") + offset, number)
    return bytes(archive)


REFUSED = {
    "empty": (b"", "is empty", "download it again"),
    "zeros": (bytes(5000), "zeros", "download it again"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS", "git lfs pull"),
    "annex": (b"/annex/objects/SHA256E-s9--00.pt\n", "git annex get"),
    "annex link": (b"../.git/annex/objects/x/y/SHA256E-s9--00.pt", "git annex get"),
    "html": (b"\n<!DOCTYPE html><title>Sign in</title>", "web page", "download it again"),
    "gzip": (gzip.compress(ARCHIVE), "unpack it"),
    "tar": (tar_of("model.pt"), "unpack it"),
    "old tar": (tar_of("sys_info"), "tar format", "save it again"),
    "safetensors": (safetensors.torch.save(CONTENT), "rename it to end in .safetensors"),
    "pickle": (pickle.dumps({"a": 1}), "plain pickle", "torch.save"),
    "text": (b"hello", "no known format"),
    "other zip": (packed({"model.pt": ARCHIVE}), "not one from torch.save", "unpack it"),
    "torchscript": (with_record("constants.pkl", b"\x80\x02)."), "TorchScript", "state_dict"),
    "big-endian": (with_record("byteorder", b"big"), "big-endian", "save it again"),
    "bzip2": (packed(RECORDS, zipfile.ZIP_BZIP2), "compressed in a way", "zip -r -0"),
    "protocol 1": (saved(CONTENT, protocol=1), "pickle_protocol=2"),
    "cut off": (ARCHIVE[:-30], "is cut off", "still being written"),
    "flipped pickle": (ARCHIVE.replace(b"weight", b"height"), "data.pkl", "CRC-32"),
    "short record": (with_record("data/0", bytes(20)), "archive/data/0 has 20 bytes", "takes 24"),
    "long record": (with_record("data/0", bytes(28)), "archive/data/0 has 28 bytes"),
    "missing record": (packed({k: v for k, v in RECORDS.items() if k != "archive/data/0"}), "data/0 is missing"),
    "repeated record": (with_record("data/1", b"").replace(b"data/1", b"data/0"), "two records"),
    "hole": (ARCHIVE[:100] + bytes(600) + ARCHIVE[700:], "not where the zip directory says"),
    "past its storage": (with_pickle(b"K\x02K\x03\x86", b"K\x03K\x03\x86"), "[3, 3] reaches past the 24 bytes"),
    "negative stride": (with_pickle(b"K\x03K\x01\x86", b"K\x03J\xff\xff\xff\xff\x86"), "impossible"),
    "unknown storage": (with_pickle(b"FloatStorage", b"PositStorage"), "torch.PositStorage"),
    "overlapping records": (with_pickle_entry(20, 10**6), "claim more bytes"),
    "inflation bomb": (with_pickle_entry(24, 10**9), "cannot give 1000000000 bytes"),
    "huge pickle": (with_pickle_entry(24, 2**31), "which is the limit"),
    "legacy, then junk": (LEGACY[:15] + b"\x80\x02junk.junk", "is damaged", "again"),
    "legacy, cut off": (LEGACY[:-1], "is cut off", "within storage"),
    "legacy, twice": (LEGACY + LEGACY, "after its last storage", "one object to a file"),
    "legacy, wrong count": (LEGACY[:-32] + struct.pack("<q", 5) + LEGACY[-24:], "the 6 elements"),
    "legacy, no data": (LEGACY[: LEGACY.rindex(b"\x80\x02]")] + b"\x80\x02].", "has no data"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusal(rewrite, case):
    rewrite.refuses(*REFUSED[case])


@pytest.mark.parametrize("whole", [ARCHIVE, LEGACY], ids=["zip", "legacy"])
def test_a_file_cut_anywhere_is_refused(rewrite, whole):
    for size in range(15, len(whole), 13):
        rewrite.refuses(whole[:size], "is cut off")


def test_damaged_data_gains_no_valid_crc(rewrite):
    damaged = ARCHIVE.replace(counting(2, 3).numpy().tobytes(), torch.ones(6).numpy().tobytes())
    _, target, result = rewrite.run(damaged, ".pt")
    assert "CRC-32" in result.stderr or zipfile.ZipFile(target).testzip() == "archive/data/0"
