"""Properties of every view of every kind of source."""

import hashlib
import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

from support.mounts import contents, listing, option_list
from support.sources import SOURCES
from support.trees import assert_same, load, tensors_in

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

# Copies and checksums of a view outlive a release, so a change to these is a change of format.
DIGESTS = json.loads(Path(__file__).with_name("digests.json").read_text())


@pytest.fixture(scope="module", params=SOURCES)
def saved(request, tmp_path_factory):
    source = SOURCES[request.param]
    return request.param, source, source.save(tmp_path_factory.mktemp(request.param))


def tensors(folder):
    """Every tensor in every file, but for the ranks' random state."""
    found = {}
    for name in listing(folder):
        if name.endswith((".pt", ".pth", ".safetensors")):
            tree = load_file(folder / name) if name.endswith(".safetensors") else load(folder / name)
            found |= tensors_in(tree, name)
    assert found, folder
    return {path: tensor for path, tensor in found.items() if "rng" not in path.split(".pt")[-1]}


def views_of(source):
    """Pairs of a view, and the options with which it is mounted in turn."""
    first = source.sizes[0]
    whole = {"mp": 1} | ({"pp": 1} if any("pp" in sizes or "stages" in sizes for sizes in source.sizes) else {})
    for sizes in source.sizes:
        yield sizes, whole
    # A merge rounds integers again, so it matters whether the cast comes before or after it.
    yield (
        {"mp": first["mp"], "dtype": "bf16", "optimizer": "drop"},
        {"mp": first["mp"]} if source.is_quantized else whole,
    )
    for scheme in source.quant:
        yield {"mp": 2, "quant": scheme}, {"mp": 2}
    for target in source.targets:
        yield {"as": target}, {"dtype": "bf16"}
        if target != "hf":
            yield {"as": target, "mp": 2}, {"mp": 1}


def test_no_view_of_an_ordinary_source_raises_a_doubt_and_each_can_be_read_back(ckptfs, saved):
    """A view of a view has the tensors that the source gives when both are asked of it at once."""
    _, source, path = saved
    for view, again in views_of(source):
        written = ckptfs.export(path, strict="on", **source.given, **view)
        given = {} if "as" in view else source.given
        twice = ckptfs.export(written, strict="on", **given, **again)
        at_once = {key: value for key, value in (view | again).items() if key not in ("stages", "vpp")}
        once = ckptfs.export(path, **source.given, **at_once)
        assert_same(tensors(twice), tensors(once), f"{view}, then {again}", ordered=False)


def digest(folder):
    """Of the names and bytes of all files but descriptors, which hold the view's path."""
    files = {name: data for name, data in contents(folder).items() if b'"checkpoints"' not in data}
    return hashlib.sha256(repr(files).encode()).hexdigest()[:32]


def test_the_bytes_of_every_view_are_pinned(ckptfs, saved):
    name, source, path = saved
    digests = {}
    for view, _ in views_of(source):
        with ckptfs.mount(path, **source.given, **view) as mount:
            digests[option_list(view)] = digest(mount.path)
    assert digests == DIGESTS[name], json.dumps({name: digests})
