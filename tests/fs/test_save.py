"""save=DIR: a job saves where it loaded from."""

import errno
import mmap
import os
import random
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from convert.tiny import saved, tiny
from layout.megatron_models import Job, Megatron, shard_path
from support.models import Gpt, shard_name
from support.mounts import contents, listing
from support.ranks import run_ranks

MODEL = Gpt(layers=1)
TRAINED = Gpt(layers=1, seed=1)
TAG = "global_step100"


@pytest.fixture
def source(tmp_path):
    """Whatever a test does, the source must be as it was."""
    root = MODEL.save_tag(tmp_path / "src", 2)
    (root / TAG / "notes.txt").write_text("notes")
    before = tree(root)
    yield root
    assert tree(root) == before


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def mount(ckptfs, source, out):
    return ckptfs.mount(source, mp=4, save=out)


def tree(root):
    """All that a user can tell of the things below a folder, but for times."""

    def describe(path):
        status = path.lstat()
        if stat.S_ISDIR(status.st_mode):
            return status.st_mode
        return status.st_mode, status.st_nlink, path.readlink() if path.is_symlink() else path.read_bytes()

    return {str(path.relative_to(root)): describe(path) for path in Path(root).rglob("*")}


def test_ranks_save_a_new_tag_at_once(ckptfs, source, out, mount):
    def save(rank):
        os.makedirs(mount / "global_step200", exist_ok=True)
        with open(mount / "global_step200" / shard_name(rank), "wb") as file:
            torch.save(TRAINED.state(4, rank), file)
            os.fsync(file.fileno())
        (mount / "latest").write_text("global_step200")

    run_ranks(4, save)
    assert (mount / "latest").read_text() == "global_step200"
    TRAINED.assert_shards(mount / "global_step200", 4, mmap=True)
    MODEL.assert_shards(mount / TAG, 4)
    assert sorted(os.listdir(out)) == ["global_step200", "latest"]
    TRAINED.assert_shards(ckptfs.mount(out, mp=3) / "global_step200", 3)

    before = tree(mount)
    mount.kill()
    assert tree(ckptfs.mount(source, mp=4, save=out)) == before


def overwrite(path, state):
    torch.save(state, path)


def replace(path, state):
    torch.save(state, path.with_suffix(".tmp"))
    path.with_suffix(".tmp").replace(path)


def recreate(path, state):
    path.unlink(missing_ok=True)
    torch.save(state, path)


@pytest.mark.parametrize("save", [overwrite, replace, recreate])
def test_a_tag_saved_over_a_source_tag_does_not_mix_with_it(ckptfs, source, out, mount, save):
    MODEL.assert_shards(mount / TAG, 4)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rank: save(mount / TAG / shard_name(rank), TRAINED.state(2, rank)), range(2)))
    assert not (mount / TAG / shard_name(3)).exists()
    TRAINED.assert_shards(mount / TAG, 2)
    assert (mount / TAG / "notes.txt").read_text() == "notes"
    TRAINED.assert_shards(ckptfs.mount(source, mp=6, save=out) / TAG, 2)

    for rank in range(2):
        (mount / TAG / shard_name(rank)).unlink()
    assert os.listdir(mount / TAG) == ["notes.txt"]


def test_a_tag_saved_without_a_mount_does_not_mix_either(ckptfs, source, out):
    TRAINED.save_tag(out, 1)
    TRAINED.assert_shards(ckptfs.mount(source, mp=4, save=out) / TAG, 1)


def test_another_file_in_a_tag_leaves_its_shards(mount, out):
    (mount / TAG / "loaded").touch()
    with open(mount / TAG / "notes.txt", "a") as notes:
        notes.write(" and more")
    MODEL.assert_shards(mount / TAG, 4)
    assert contents(out) == {f"{TAG}/loaded": b"", f"{TAG}/notes.txt": b"notes and more"}


def test_weights_for_another_loader_leave_a_tags_shards(ckptfs, tmp_path, out):
    source = MODEL.save_tag(tmp_path / "src", 2)
    (source / TAG / "pytorch_model.bin").touch()
    mount = ckptfs.mount(source, mp=4, save=out)
    (mount / TAG / "model.safetensors").touch()
    MODEL.assert_shards(mount / TAG, 4)


def test_changing_one_shard_in_place_copies_its_whole_tag(mount, out):
    (mount / TAG / shard_name(2)).chmod(0o600)
    assert stat.S_IMODE((mount / TAG / shard_name(2)).stat().st_mode) == 0o600
    MODEL.assert_shards(mount / TAG, 4)
    MODEL.assert_shards(out / TAG, 4)


def test_a_removed_tag_stays_hidden_and_leaves_no_trace_among_the_tags(ckptfs, source, out, mount):
    other_node = ckptfs.mount(source, mp=4, save=out)
    assert (other_node / TAG).exists()
    (out / ".ckptfs").write_bytes(b"\0-latest")  # a record that a crash cut short
    shutil.rmtree(mount / TAG)
    assert os.listdir(mount) == os.listdir(other_node) == ["latest"]
    assert os.listdir(out) == [".ckptfs"] and (out / ".ckptfs").is_file()
    mount.kill()

    (out / ".ckptfs-0123456789abcdef").write_text("a copy that was cut short")
    again = ckptfs.mount(source, mp=6, save=out)
    (again / TAG).mkdir()
    assert os.listdir(again / TAG) == []
    (again / TAG).rmdir()
    assert os.listdir(again) == ["latest"] and os.listdir(out) == [".ckptfs"]


def test_a_source_tag_can_be_renamed(mount, out):
    (mount / TAG).rename(mount / "best")
    assert sorted(os.listdir(mount)) == ["best", "latest"]
    MODEL.assert_shards(mount / "best", 4)
    assert listing(out / "best") == listing(mount / "best") and (out / "best/notes.txt").exists()


def test_readers_of_latest_never_miss_it_while_it_is_replaced(mount):
    done = threading.Event()

    def read():
        seen = set()
        while not done.is_set():
            seen.add((mount / "latest").read_text())
        return seen

    def write(rank):
        for _ in range(100):
            (mount / f"latest.{rank}").write_text(str(rank) * 20)
            (mount / f"latest.{rank}").replace(mount / "latest")

    with ThreadPoolExecutor(6) as pool:
        readers = [pool.submit(read) for _ in range(3)]
        try:
            list(pool.map(write, range(3)))
        finally:
            done.set()
        assert set().union(*(reader.result() for reader in readers)) <= {TAG, "0" * 20, "1" * 20, "2" * 20}


def test_open_files_outlive_their_names(mount):
    with open(mount / "latest") as virtual, open(mount / "scratch", "w+b", buffering=0) as saved:
        (mount / "latest").write_text("other")
        (mount / "scratch").unlink()
        assert virtual.read() == TAG
        os.fchmod(saved.fileno(), 0o400)
        os.posix_fallocate(saved.fileno(), 0, 10)
        saved.truncate(8)
        with mmap.mmap(saved.fileno(), 8) as mapped:
            mapped[:3] = b"abc"
        assert saved.read() == b"abc\0\0\0\0\0"
        assert os.fstat(saved.fileno()).st_nlink == 0


def test_a_folder_swapped_for_a_link_is_not_followed(mount, out, tmp_path):
    (mount / "folder").mkdir()
    (tmp_path / "outside").mkdir()
    folder = os.open(mount / "folder", os.O_RDONLY)
    (out / "folder").rmdir()
    (out / "folder").symlink_to(tmp_path / "outside")
    with pytest.raises(OSError):
        os.mkdir("new", dir_fd=folder)
    os.close(folder)
    assert not os.listdir(tmp_path / "outside")


def test_its_own_names_cannot_be_changed(mount):
    for change in ((mount / ".ckptfs/new").touch, (mount / ".ckptfs/errors").unlink, (mount / ".ckptfs-x").mkdir):
        with pytest.raises(PermissionError):
            change()


def append(path):
    with open(path, "ab") as file:
        file.write(b"more")


CHANGES = [
    lambda a, _: a.write_bytes(b"new"),
    lambda a, _: a.touch(exist_ok=False),
    lambda a, _: append(a),
    lambda a, _: os.truncate(a, 2),
    lambda a, _: a.chmod(0o750),
    lambda a, _: os.utime(a, (5, 5)),
    lambda a, _: a.mkdir(),
    lambda a, _: a.rmdir(),
    lambda a, _: a.unlink(),
    lambda a, _: a.symlink_to("dangling/link"),
    os.link,
    os.rename,
    os.rename,
]


@pytest.mark.parametrize("seed", range(8))
def test_random_changes_behave_as_on_a_local_disk(ckptfs, tmp_path, out, seed):
    source = MODEL.save_tag(tmp_path / "src", 1)
    for name in ("a/a/a", "a/a/b", "a/b", "b/a/a", "c"):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(name)
    original = tree(source)
    mount = ckptfs.mount(source, mp=1, save=out)
    local = shutil.copytree(mount, tmp_path / "local")

    def outcome(change, root, names):
        try:
            change(*(root / name for name in names))
        except OSError as error:
            return errno.errorcode[error.errno]

    chance = random.Random(seed)
    for step in range(120):
        change = chance.choice(CHANGES)
        names = ["/".join(chance.choices("abc", k=chance.randint(1, 3))) for _ in range(2)]
        assert outcome(change, mount, names) == outcome(change, local, names), (step, names)
        if step % 10 == 0:
            assert tree(mount) == tree(local), step
    mount.unmount()
    assert tree(ckptfs.mount(source, mp=1, save=out)) == tree(local)
    assert tree(source) == original


def test_rank_folders_of_a_replaced_tag_are_hidden_too(ckptfs, tmp_path, out):
    mount = ckptfs.mount(Megatron(layers=1).save(tmp_path / "src", Job()), mp=4, save=out)
    assert len(os.listdir(mount / "iter_0000100")) == 4
    trained, job = Megatron(layers=1, dtype=torch.float16), Job(mp=2)
    for place in job.places():
        path = shard_path(mount.path, job, *place)
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(trained.state(job, *place), path)
    (mount / "latest_checkpointed_iteration.txt").write_text("100")
    assert tree(mount) == tree(out)
    trained.assert_view(mount.path, job)


@pytest.mark.parametrize("tag", ["", "step1"])
@pytest.mark.parametrize(
    ("view", "shard"),
    [
        ("as=llama,mp=2", "consolidated.00.pth"),
        ("as=deepspeed,mp=2", f"release/{shard_name(1)}"),
        ("as=megatron,mp=2", "release/mp_rank_01/model_optim_rng.pt"),
        ("as=megatron,mp=2", "release/mp_rank_00_001/model_optim_rng.pt"),
        ("as=hf", "model-00001-of-00002.safetensors"),
    ],
)
def test_a_saved_shard_hides_the_converted_ones(ckptfs, tmp_path, out, llama_run, tag, view, shard):
    mount = ckptfs.mount(llama_run, save=out, **{view: True})

    def shards(folder):
        names = [name for name in listing(mount / folder) if not name.startswith("step1/")]
        return [name for name in names if name.endswith((".pt", ".pth", ".safetensors"))]

    before = shards("step1")
    (mount / tag / shard).parent.mkdir(exist_ok=True)
    (mount / tag / shard).write_bytes(b"saved")
    assert shards(tag) == [shard]
    assert shards("" if tag else "step1") == ([] if tag else before)


@pytest.fixture(scope="module")
def llama_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    saved(tiny("llama", vocab_size=96), run / "step1")
    (run / "latest").write_text("step1")
    return run


def test_a_save_folder_of_the_first_release_opens_whole(ckptfs, source, out):
    """It recorded `-` for a removed path and `=` for a tag whose shards were saved over."""
    TRAINED.save(out / "global_step200", 4)
    (out / "latest").write_text("global_step200")
    (out / ".ckptfs").write_bytes(f"\0={TAG}\n\0\0-{TAG}/notes.txt\n\0".encode())
    mount = ckptfs.mount(source, mp=4, save=out, strict="on")
    assert contents(mount) == {name: data for name, data in contents(out).items() if name != ".ckptfs"}


def test_the_first_release_recorded_a_converted_root_under_its_tag(ckptfs, out, llama_run):
    out.mkdir()
    (out / ".ckptfs").write_bytes(b"\0=step1\n\0\0-consolidated.01.pth\n\0")
    mount = ckptfs.mount(llama_run, mp=2, save=out, **{"as": "llama"})
    assert sorted(os.listdir(mount)) == ["params.json", "step1"]


def test_changing_a_converted_shard_in_place_copies_the_others(ckptfs, out, llama_run):
    mount = ckptfs.mount(llama_run, mp=2, save=out, **{"as": "megatron"})
    before = contents(mount)
    (mount / "release/mp_rank_00/model_optim_rng.pt").chmod(0o600)
    assert contents(mount) == before and contents(out / "release") == contents(mount / "release")


def test_a_tag_saved_at_another_size_is_a_doubt(ckptfs, source, out):
    TRAINED.save_tag(out, 4, tag="global_step200")
    ckptfs.mount(source, mp=4, save=out, strict="on")
    TRAINED.save_tag(out, 2, tag="global_step300")
    ckptfs.refuses(source, "global_step200 was saved at mp=4", mp=2, save=out, strict="on")
    mount = ckptfs.mount(source, mp=2, save=out)
    assert "global_step200 was saved at mp=4" in mount.log() and "global_step300" not in mount.log()
    TRAINED.assert_shards(mount / "global_step200", 4)


def test_a_tag_saved_as_torch_dist_fits_any_size(ckptfs, out, llama_run):
    ckptfs.run("export", llama_run / "step1", out / "next", "-o", "as=megatron,format=torch_dist")
    assert list(out.glob("next/*/.metadata"))
    assert "was saved at" not in ckptfs.mount(llama_run, mp=2, save=out, **{"as": "megatron"}).log()


@pytest.mark.parametrize(
    ("family", "sizes", "other"),
    [("megatron", "mp=2,pp=2", "mp=2"), ("llama", "mp=2", "mp=1"), ("deepspeed", "mp=2", "mp=1")],
)
def test_the_sizes_of_a_converted_save_are_checked_too(ckptfs, out, llama_run, family, sizes, other):
    ckptfs.run("export", llama_run / "step1", out / "next", "-o", f"as={family},{sizes}")
    assert "was saved at" not in ckptfs.mount(llama_run, save=out, **{f"as={family},{sizes}": True}).log()
    assert f"was saved at {sizes}," in ckptfs.mount(llama_run, save=out, **{f"as={family},{other}": True}).log()
