"""Without device=, the kernels run on the CPU."""

from support.models import Gpt
from support.mounts import contents


def test_the_driver_is_neither_looked_for_nor_mentioned(ckptfs, tmp_path):
    source = Gpt(layers=1, hidden=256, heads=4, vocab=4096).save(tmp_path, 1)  # large enough for `auto` to try
    mount = ckptfs.mount(source, dtype="bf16", env={"LD_DEBUG": "libs"})
    assert contents(mount) and mount.stats()["device"] == "cpu"
    assert "libfuse3" in mount.log()
    assert "libcuda.so" not in mount.log() and "cuda:0" not in mount.log()
