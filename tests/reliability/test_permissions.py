"""A mount by root gives nobody more than the source does. tests/fs/test_system.py has the plain modes."""

import json
import os
import shutil
import struct
import time

import pytest

from convert.tiny import saved, tiny
from fs.machine import ALICE, BOB, TEAM, as_user, needs_root, private_machine
from layout.pipeline_models import VOCAB, Pipe
from support.models import Gpt, shard_name
from support.mounts import listing

pytestmark = needs_root

OWNER, USER, GROUP_OWNER, MASK, OTHER = 1, 2, 4, 16, 32


@pytest.fixture(scope="module")
def machine():
    with private_machine() as machine:
        yield machine


def set_access_list(path, *entries):
    value = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(path, "system.posix_acl_access", value)


def mounted(machine, source, view="mp=1"):
    point = machine.folder(f"{source.name}-view")
    machine.run(machine.binary, source, point, "-o", f"{view},cache=all,cache_dir={machine.home}/cache")
    return point


def can_read(machine, user, path):
    return machine.run(*user, "sha256sum", path, status=None).returncode == 0


def test_a_link_out_of_the_source_needs_the_rights_to_follow_it(machine):
    vault = Gpt().save(machine.folder("vault", owner=ALICE, mode=0o700), 2)
    (vault / "secret.txt").write_text("secret")
    (vault / "inner").mkdir()
    (vault / "inner/secret.txt").write_text("secret")
    source = machine.folder("linked", owner=BOB)
    for name in (shard_name(0), shard_name(1), "secret.txt", "inner"):
        (source / name).symlink_to(vault / name)
    (source / "open.txt").write_text("open")
    view = mounted(machine, source)

    assert can_read(machine, as_user(BOB), view / "open.txt")
    for name in (shard_name(0), "secret.txt", "inner/secret.txt"):
        assert can_read(machine, as_user(0), view / name)
        assert not can_read(machine, as_user(BOB), view / name)
    assert machine.run(*as_user(BOB), "ls", machine.home / "cache/v1-0", status=None).returncode != 0


def test_a_descriptor_that_leads_out_of_the_source_needs_them_too(machine):
    vault = Gpt().save(machine.folder("safe", owner=ALICE, mode=0o700), 2)
    descriptor = machine.folder("described", owner=BOB) / "shards.json"
    shards = [str(vault / shard_name(rank)) for rank in range(2)]
    descriptor.write_text(json.dumps({"type": "Megatron", "version": 0, "checkpoints": shards}))
    os.chown(descriptor, BOB, BOB)
    view = mounted(machine, descriptor)

    assert can_read(machine, as_user(0), view / shard_name(0))
    assert not can_read(machine, as_user(BOB), view / shard_name(0))


def test_an_access_list_that_shuts_someone_out_is_honoured(machine):
    source = Gpt().save(machine.folder("listed"), 2)
    set_access_list(
        source / shard_name(1), (OWNER, 6, -1), (USER, 0, BOB), (GROUP_OWNER, 4, -1), (MASK, 4, -1), (OTHER, 4, -1)
    )
    notes = source / "notes.txt"
    notes.write_text("for one user, not for the group")
    os.chown(notes, 0, TEAM)
    set_access_list(notes, (OWNER, 6, -1), (USER, 4, ALICE), (GROUP_OWNER, 0, -1), (MASK, 4, -1), (OTHER, 0, -1))
    view = mounted(machine, source)

    assert can_read(machine, as_user(BOB), source / shard_name(0))
    assert not can_read(machine, as_user(BOB), view / shard_name(0))
    assert can_read(machine, as_user(0), view / "notes.txt")
    assert not can_read(machine, as_user(BOB, TEAM), view / "notes.txt")


def readable(machine, user, folder):
    """The files below a folder, as root lists them, of which the user gets the bytes or the attributes."""
    script = "for name; do if head -c1 $name || getfattr -n user.ckptfs.sources $name; then echo $name >&3; fi; done"
    names = listing(machine.inside(folder))
    assert names
    return set(
        machine.run(*user, "sh", "-c", f"exec 3>&1 >/dev/null; {script}", "sh", *names, cwd=folder).stdout.split()
    )


def run_with_newest(machine, name, tag):
    """A run whose newest tag, like all else in it, is open to all."""
    root = machine.folder(name)
    saved(tiny("llama"), root / tag)
    (root / "latest").write_text(tag)
    machine.run("chmod", "-R", "a+rX", root)
    return root


@pytest.mark.parametrize(
    ("target", "weights", "closed"),
    [("hf", "model.safetensors", "steps/1"), ("megatron", "release/mp_rank_00/model_optim_rng.pt", "steps")],
)
def test_the_newest_tag_is_as_closed_at_the_root_as_in_its_place(machine, target, weights, closed):
    root = run_with_newest(machine, f"run-{target}", "steps/1")
    view = mounted(machine, root, f"as={target}")
    everything = readable(machine, as_user(0), view)
    assert weights in everything and readable(machine, as_user(BOB), view) == everything

    (root / closed).chmod(0o700)
    assert not can_read(machine, as_user(BOB), view / weights)
    time.sleep(1.1)  # the kernel keeps a folder's mode for a second
    assert readable(machine, as_user(BOB), view) <= {"latest"}
    assert readable(machine, as_user(0), view) == everything
    if target == "megatron":
        assert machine.run(*as_user(BOB), "ls", view / "release", status=None).returncode != 0

    machine.run(machine.binary, "export", root, f"{root}-out", "-o", f"as={target},cache=off")
    assert readable(machine, as_user(BOB), machine.home / f"{root.name}-out") <= {"latest"}


def test_a_group_that_may_enter_the_tag_reads_it_at_the_root(machine):
    root = run_with_newest(machine, "teamwork", "step")
    machine.run("chown", "-R", f"{ALICE}:{TEAM}", root / "step")
    (root / "step").chmod(0o750)
    weights = mounted(machine, root, "as=hf") / "model.safetensors"
    assert [can_read(machine, user, weights) for user in (as_user(ALICE), as_user(BOB, TEAM), as_user(BOB))] == [
        1,
        1,
        0,
    ]


@pytest.mark.parametrize("target", ["hf", "llama"])
def test_what_is_made_from_a_closed_configuration_is_closed(machine, target):
    root = run_with_newest(machine, f"configured-{target}", "step")
    (root / "step/config.json").chmod(0o600)
    view = mounted(machine, root, f"as={target}")
    assert {name.rpartition("/")[2] for name in readable(machine, as_user(BOB), view)} <= {"generation_config.json"}


def test_a_link_to_the_newest_tag_needs_the_rights_to_follow_it(machine):
    root = run_with_newest(machine, "pointing", "step")
    (root / "step").symlink_to(shutil.move(root / "step", machine.folder("away", mode=0o700)))
    assert readable(machine, as_user(BOB), mounted(machine, root, "as=megatron")) <= {"latest"}


def test_a_configuration_that_a_closed_tag_rewrites_is_closed(machine):
    root = machine.folder("neox")
    Pipe("gpt-neox").save(root / "step", mp=2, pp=1)
    shutil.move(root / "step/configs", root)
    (root / "latest").write_text("step")
    config = mounted(machine, root, f"mp=1,vocab={VOCAB}") / "configs/model.yml"
    assert can_read(machine, as_user(BOB), config)
    (root / "step").chmod(0o700)
    assert can_read(machine, as_user(0), config) and not can_read(machine, as_user(BOB), config)


def test_closing_a_folder_on_a_links_way_takes_effect_under_a_mount(machine):
    store = Gpt().save(machine.folder("store"), 2)
    (store / "notes.txt").write_text("notes")
    source = machine.folder("snapshot")
    for path in store.iterdir():
        (source / path.name).symlink_to(path)
    view = mounted(machine, source)
    assert readable(machine, as_user(BOB), view) == {shard_name(0), "notes.txt"}
    store.chmod(0o700)
    assert not readable(machine, as_user(BOB), view)


@pytest.mark.parametrize("exporter", [as_user(0), as_user(ALICE, TEAM), as_user(ALICE)], ids=["root", "member", "left"])
def test_an_export_does_not_hand_one_groups_rights_to_another(machine, request, exporter):
    home = machine.folder(f"grouped-{request.node.callspec.id}", owner=ALICE)
    source = Gpt().save(home / "source", 2)
    for path in source.iterdir():
        os.chown(path, ALICE, TEAM)
        path.chmod(0o640)
    machine.run(*exporter, machine.binary, "export", source, home / "out", "-o", "mp=1,cache=off")
    assert can_read(machine, exporter, home / "out" / shard_name(0))
    assert not can_read(machine, as_user(BOB, 0, ALICE), home / "out" / shard_name(0))
