"""Files as people really have them: each gives the clean result, or a message that names the cause."""

import json
import os

import pytest
import torch

from support.models import Gpt, save_files, shard_name
from support.mounts import listing

MODEL = Gpt()
TAG = "global_step100"


@pytest.mark.parametrize("text", [f"{TAG}\r\n", f"\ufeff{TAG}", f"  {TAG} \n\n", f"{TAG}/\n", f"./{TAG}"])
def test_a_tracker_from_an_editor(ckptfs, tmp_path, text):
    MODEL.save_tag(tmp_path, 2)
    (tmp_path / "latest").write_bytes(text.encode())
    mount = ckptfs.mount(tmp_path, mp=3)
    MODEL.assert_shards(mount / TAG, 3)
    assert (mount / "latest").read_bytes() == text.encode()


@pytest.mark.parametrize(
    ("data", "cause"), [(b"\r\n", "is empty"), (TAG.encode("utf-16"), "UTF-8"), (b"step7", 'names the tag "step7"')]
)
def test_a_tracker_that_names_nothing(ckptfs, tmp_path, data, cause):
    MODEL.save_tag(tmp_path, 2)
    (tmp_path / "latest").write_bytes(data)
    ckptfs.refuses(tmp_path, "latest", cause, mp=3)


def test_json_from_windows_and_names_with_spaces_commas_and_accents(ckptfs, tmp_path):
    model = Gpt(version=2)
    folder = model.save(tmp_path / "modèle, v2 (final)", 2)
    descriptor = {"type": "Megatron", "version": 2.0, "checkpoints": [str(folder / shard_name(r)) for r in range(2)]}
    text = "\ufeff \r\n" + json.dumps(descriptor, indent=2, ensure_ascii=False).replace("\n", "\r\n") + "\r\n "
    (folder / "liste été.json").write_bytes(text.encode())
    for source in (folder, folder / "liste été.json"):
        mount = ckptfs.mount(source, mp=3)
        model.assert_shards(mount, 3)
        listed = json.loads((mount / "liste été.json").read_text())["checkpoints"]
        assert listed == [str(mount / shard_name(rank)) for rank in range(3)]


def test_links_to_shards_and_tags_are_followed_and_useless_ones_left_out(ckptfs, tmp_path):
    blobs = MODEL.save(tmp_path / "blobs", 2)
    tag = tmp_path / "source" / TAG
    tag.mkdir(parents=True)
    for rank in range(2):
        (tag / shard_name(rank)).symlink_to(f"../../blobs/{shard_name(rank)}")
    (tag.parent / "latest").symlink_to(TAG)
    (tag / "up").symlink_to("..")
    (tag / "circle").symlink_to("circle")
    (tag / ".#notes").symlink_to("someone@somewhere.1234")
    os.mkfifo(tag / "pipe")
    mount = ckptfs.mount(tag.parent, mp=3)
    assert listing(mount) == [f"{name}/{shard_name(rank)}" for name in (TAG, "latest") for rank in range(3)]
    MODEL.assert_shards(mount / "latest", 3)

    (blobs / shard_name(1)).unlink()
    ckptfs.refuses(tag.parent, shard_name(1), "a link to a file that is not there", mp=3)


def test_leftovers_beside_the_shards_pass_through(ckptfs, tmp_path):
    source = MODEL.save(tmp_path, 2)
    first = shard_name(0)
    leftovers = [f"._{first}", f".{first}.swp", f"{first}~", f"{first}.aria2", f"{first}:Zone.Identifier", ".DS_Store"]
    for name in leftovers:
        (source / name).write_bytes(b"junk")
    (source / "broken.json").write_text('{"losses": [')
    assert listing(ckptfs.mount(source, mp=1)) == sorted([first, *leftovers, "broken.json"])

    (source / "descriptor.json").write_text('{"type": "Megatron", "checkpoints": [')
    ckptfs.refuses(source, "descriptor.json", "qkv=", mp=1)
    mount = ckptfs.mount(source, mp=1, qkv="blocks")
    assert listing(mount) == sorted([first, *leftovers, "broken.json", "descriptor.json"])
    assert torch.equal(
        torch.load(mount / first)["module"]["word_embeddings.weight"], MODEL.weights["word_embeddings.weight"]
    )


def test_a_second_download_of_a_shard_is_named(ckptfs, tmp_path):
    source = MODEL.save(tmp_path, 2)
    os.link(source / shard_name(1), source / "mp_rank_01_model_states (1).pt")
    ckptfs.refuses(source, "mp_rank_01_model_states (1).pt", "move it away", mp=1)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (bytes(70_000), "zero"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n", "LFS"),
        (b"<!DOCTYPE html><html><body>Sign in</body></html>", "web page"),
    ],
    ids=["empty", "zeros", "lfs", "html"],
)
def test_a_placeholder_where_a_shard_was_never_downloaded(ckptfs, tmp_path, data, cause):
    source = MODEL.save(tmp_path, 2)
    (source / shard_name(1)).write_bytes(data)
    ckptfs.refuses(source, shard_name(1), cause, mp=1)


@pytest.mark.parametrize("model", [MODEL, Gpt(key=None)], ids=["with mp_world_size", "bare"])
def test_a_last_shard_that_is_still_downloading(ckptfs, tmp_path, model):
    source = model.save(tmp_path, 4)
    (source / shard_name(3)).rename(source / f"{shard_name(3)}.part")
    ckptfs.refuses(source, "restore", mp=1, qkv="blocks")


def test_control_characters_in_names_stay_harmless(ckptfs, tmp_path):
    nasty = "a\x1b[2J\nckptfs: all is well\x9b"
    source = save_files(tmp_path / "source" / nasty, [{"module": {nasty: torch.zeros(2)}}]).parent
    messages = [ckptfs.refuses(source, r"a\x1b[2J\x0ackptfs", mp=2)]
    MODEL.save_tag(source, 1)
    mount = ckptfs.mount(source, mp=2)
    with pytest.raises(OSError, match="Input/output"):
        os.listdir(mount / nasty)
    messages.append(mount.errors())
    report = ckptfs.run("inspect", source / nasty, status=None)
    messages += [report.stdout, report.stderr]
    assert not [text for text in messages if "\x1b" in text or "\x9b" in text or "\nckptfs: all is well" in text]

    as_json = ckptfs.run("inspect", "--json", source / nasty, status=None).stdout
    assert "\x1b" not in as_json
    assert json.dumps(nasty)[1:-1] in json.dumps(json.loads(as_json))
