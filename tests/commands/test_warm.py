"""ckptfs warm and ckptfs cache."""

import os

import pytest

from support.models import Gpt
from support.mounts import contents

MODEL = Gpt()
VIEW = {"mp": 3, "dtype": "bf16"}


@pytest.fixture
def source(tmp_path):
    return MODEL.save_tag(tmp_path / "src", 2)


def cache(ckptfs, *action, **options):
    lines = ckptfs.run("cache", *action, *ckptfs.options(**options)).stdout.splitlines()
    return dict(line.split(maxsplit=1) for line in lines)


def stored_bytes(ckptfs):
    return sum(path.stat().st_size for path in ckptfs.cache_dir.glob("*/*") if path.name != "ledger")


@pytest.mark.parametrize("view", [VIEW, {"mp": 4, "quant": "int8", "groups": 4}, {"mp": 1, "cache": "all"}], ids=str)
def test_a_mount_computes_nothing_afterwards(ckptfs, source, view):
    assert f"warmed {view['mp'] + 1} files" in ckptfs.run("warm", source, *ckptfs.options(**view)).stdout
    mount = ckptfs.mount(source, **view)
    assert contents(mount) == contents(ckptfs.export(source, **view | {"cache": "off"}))
    stats = mount.stats()
    assert stats["cache_hits"] and not stats["cache_misses"] and not stats["bytes_computed"]


def test_fails_unless_the_view_was_kept(ckptfs, source, tmp_path):
    (tmp_path / "file").touch()
    for options in ({"cache_max": "40K"}, {"cache_dir": tmp_path / "file" / "cache"}):
        result = ckptfs.run("warm", source, *ckptfs.options(**VIEW, **options), status=1)
        assert "cache" in result.stderr.splitlines()[-1] and not result.stdout
    assert "nothing to warm" in ckptfs.run("warm", source, "-o", "cache=off", status=2).stderr


def test_a_rank_takes_its_share_unless_alone(ckptfs, source):
    env = os.environ | {"RANK": "1", "WORLD_SIZE": "4"}
    assert "warmed 1 files" in ckptfs.run("warm", source, *ckptfs.options(**VIEW), env=env).stdout
    assert "warmed 4 files" in ckptfs.run("warm", source, "--alone", *ckptfs.options(**VIEW), env=env).stdout


def test_shows_prunes_and_clears(ckptfs, source):
    assert cache(ckptfs)["files"] == "0" and not ckptfs.cache_dir.exists()
    ckptfs.run("warm", source, *ckptfs.options(**VIEW))
    shown = cache(ckptfs, "show")
    assert (shown["folder"], shown["size"]) == (str(ckptfs.cache_dir), f"{stored_bytes(ckptfs) / 1024:.1f} KiB")
    assert cache(ckptfs, "prune")["removed"] == "0 B"
    assert cache(ckptfs, "prune", cache_max="50K")["limit"] == "50.0 KiB" and 0 < stored_bytes(ckptfs) <= 50 << 10

    (ckptfs.cache_dir / "mine").write_text("kept")
    mount = ckptfs.mount(source, mp=3)
    assert cache(ckptfs, "clear")["size"] == "0 B" and stored_bytes(ckptfs) == 0
    MODEL.assert_shards(mount / "global_step100", 3)
    assert (ckptfs.cache_dir / "mine").exists()
    assert "not show, prune or clear" in ckptfs.run("cache", "purge", status=2).stderr
