"""The cluster commands of docs/usage.md under real launchers, and what they leave behind."""

import os
from pathlib import Path

import pytest

from docs.samples import MODEL, make_samples
from support.docs import commands_for
from support.mounts import contents
from support.sandbox import needs_root, run_in_sandbox

pytestmark = needs_root

OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}
NOTHING_IS_LEFT = 'test -z "$(findmnt -t fuse.ckptfs)$(ls -A /run/ckptfs-0)"'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    script = "".join(commands_for("usage.md", __file__))
    make_samples(folder, script)
    slurm = Path(__file__).with_name("slurm.sh")
    output = run_in_sandbox(f"exec 2>&1\n. '{slurm}'\n{script}\n{NOTHING_IS_LEFT}", folder, **OPEN_MPI)
    (folder / "output").write_text(output)
    return folder


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun", "srun"])
def test_ranks_load_their_shards_from_one_folder(folder, launcher):
    loaded = folder / "loaded" / launcher
    MODEL.assert_shards(loaded, 4)
    assert len({(loaded / f"folder{rank}").read_text() for rank in range(4)}) == 1


def test_srun_divides_an_export(folder):
    MODEL.assert_shards(folder / "checkpoints-mp8/global_step100", 8)
    assert sorted(os.listdir(folder / "checkpoints-mp8")) == ["global_step100", "latest"]
    assert (folder / "output").read_text().count("it is the last") == 1


def test_mpirun_divides_warming(ckptfs, folder):
    lines = (folder / "output").read_text().splitlines()
    assert sorted(line.split()[1] for line in lines if line.startswith("warmed")) == ["2", "3"]
    mount = ckptfs.mount(folder / "checkpoints", mp=4, dtype="bf16", cache_dir=folder / "shared-cache")
    assert contents(mount) and mount.stats()["bytes_computed"] == 0
