"""A mount by root gives nobody more than the source does. tests/fs/test_system.py has the plain modes."""

import json
import os
import struct

import pytest

from fs.machine import ALICE, BOB, TEAM, as_user, needs_root, private_machine
from support.models import Gpt, shard_name

pytestmark = needs_root

OWNER, USER, GROUP_OWNER, MASK, OTHER = 1, 2, 4, 16, 32


@pytest.fixture(scope="module")
def machine():
    with private_machine() as machine:
        yield machine


def set_access_list(path, *entries):
    value = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(path, "system.posix_acl_access", value)


def mounted(machine, source):
    point = machine.folder(f"{source.name}-view")
    machine.run(machine.binary, source, point, "-o", f"mp=1,cache=all,cache_dir={machine.home}/cache")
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
