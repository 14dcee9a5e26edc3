"""Folders that torch.distributed.checkpoint.save wrote."""

import json
import pickle
import shutil
import zipfile
from argparse import Namespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed._shard.sharded_tensor import Shard, ShardedTensor
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard as Along
from torch.distributed.tensor import distribute_tensor

from support.models import Gpt, noise, piece, shard_name
from support.mounts import listing
from support.ranks import run_ranks
from support.trees import assert_same, load

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

MODEL = Gpt(
    extra={
        "args": Namespace(num_attention_heads=12, seed=7),
        "schedule": {"rates": [0.1, 0.01], "name": "cosine", "history": [{"loss": torch.tensor(2.5)}, None]},
        "rng": torch.arange(9, dtype=torch.uint8),
        "average": {"empty": torch.zeros(0, 3), "transposed": noise("average", 4, 6).T},
    }
)
DENSE = "module.transformer.layers.0.attention.dense.weight"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Saved by five ranks, which divide no axis evenly, and leave the last without any of the 8 positions."""
    folder = tmp_path_factory.mktemp("dcp")

    def save(_rank):
        mesh = init_device_mesh("cpu", (5,))
        state = MODEL.state(1, 0)
        for index, (name, whole) in enumerate(state["module"].items()):
            axis = 0 if "position" in name else index // 2 % whole.dim()
            state["module"][name] = distribute_tensor(whole, mesh, [Along(axis)])
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, thread_count=2))

    run_ranks(5, save)
    return folder


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "src")


def assert_view(mount, model, mp):
    assert listing(mount.path) == [shard_name(rank) for rank in range(mp)]
    for rank in range(mp):
        assert_same(load(mount / shard_name(rank)), model.state(mp, rank), ordered=False)


def edit_metadata(folder, edit):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    edit(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def ranges_of(metadata, name=DENSE):
    return [stored for index, stored in metadata.storage_data.items() if index.fqn == name]


@pytest.mark.parametrize("mp", [1, 3, 4])
def test_uneven_chunks_and_objects_read_back(ckptfs, saved, mp):
    mount = ckptfs.mount(saved, mp=mp)
    assert_view(mount, MODEL, mp)
    assert zipfile.ZipFile(mount / shard_name(0)).testzip() is None


def test_grids_and_bricks(ckptfs, tmp_path):
    """Both axes at once, one axis twice over, and boxes that form no grid."""
    bricks = [((0, 0), (48, 7)), ((0, 7), (5, 41)), ((5, 7), (43, 30)), ((5, 37), (43, 11))]

    def save(rank):
        mesh = init_device_mesh("cpu", (2, 2))
        state = MODEL.state(1, 0)
        for name, whole in state["module"].items():
            if name.endswith("dense.weight"):
                (top, left), (height, width) = bricks[rank]
                mine = whole[top : top + height, left : left + width].contiguous()
                shard = Shard.from_tensor_and_offsets(mine, [top, left], rank)
                state["module"][name] = ShardedTensor._init_from_local_shards([shard], whole.shape)
            else:
                state["module"][name] = distribute_tensor(whole, mesh, [Along(whole.dim() - 1), Along(0)])
        dcp.save(state, checkpoint_id=tmp_path / "src")

    run_ranks(4, save)
    assert_view(ckptfs.mount(tmp_path / "src", mp=3), MODEL, 3)


def test_bare_weights_go_under_module_and_other_files_pass(ckptfs, tmp_path):
    model = Gpt(layers=1)
    dcp.save(model.shard(1, 0) | {"iteration": 100}, checkpoint_id=tmp_path / "run/step-100")
    (tmp_path / "run/step-100/notes.txt").write_text("kept")
    mount = ckptfs.mount(tmp_path / "run", mp=2, heads=12)
    assert_same(load(mount / "step-100" / shard_name(1)), model.state(2, 1), ordered=False)
    assert (mount / "step-100/notes.txt").read_text() == "kept"


def test_names_choose_the_family(ckptfs, tmp_path):
    axes = {"self_attn.q_proj": 0, "self_attn.k_proj": 0, "self_attn.v_proj": 0, "self_attn.o_proj": 1}
    axes |= {"mlp.gate_proj": 0, "mlp.up_proj": 0, "mlp.down_proj": 1}
    axes = {f"model.layers.0.{name}.weight": axis for name, axis in axes.items()} | {"model.embed_tokens.weight": 0}
    weights = {name: noise(name, 8, 8) for name in axes}
    dcp.save({"app": {"model": weights}}, checkpoint_id=tmp_path / "src")
    mount = ckptfs.mount(tmp_path / "src", mp=2, heads=4)
    expected = {name: piece(whole, axes[name], 2, 1) for name, whole in weights.items()}
    assert_same(load(mount / shard_name(1))["app"]["model"], expected, ordered=False)


def test_unknown_names_are_refused_or_replicated(ckptfs, tmp_path):
    weights = {"encoder.filter": noise("filter", 3, 5)}
    dcp.save({"model": weights}, checkpoint_id=tmp_path / "src")
    ckptfs.refuses(tmp_path / "src", "encoder.filter", "unknown=replicate", mp=2)
    mount = ckptfs.mount(tmp_path / "src", mp=2, unknown="replicate")
    assert_same(load(mount / shard_name(1))["model"], weights, ordered=False)


def trained_module(model):
    root = torch.nn.Module()
    for name, whole in model.weights.items():
        *path, leaf = name.split(".")
        module = root
        for step in path:
            if not hasattr(module, step):
                module.add_module(step, torch.nn.Module())
            module = getattr(module, step)
        module.register_parameter(leaf, torch.nn.Parameter(whole.clone()))
        getattr(module, leaf).grad = noise(f"gradient {name}", *whole.shape)
    optimizer = torch.optim.AdamW(root.parameters())
    optimizer.step()
    return root, optimizer


def test_optimizer_state_follows_its_parameter_by_name(ckptfs, tmp_path):
    model = Gpt(layers=1, dtype=torch.float32)
    weights, optimizer = get_state_dict(*trained_module(model))
    dcp.save({"model": weights, "optimizer": optimizer, "iteration": 1}, checkpoint_id=tmp_path / "src")
    state = {
        name: {key: value if key == "step" else model.cut(name, value, 3, 2) for key, value in own.items()}
        for name, own in optimizer["state"].items()
    }
    kept = load(ckptfs.mount(tmp_path / "src", mp=3, heads=12, dtype="bf16") / shard_name(2))
    assert_same(kept["optimizer"], optimizer | {"state": state}, ordered=False)
    assert load(ckptfs.mount(tmp_path / "src", mp=3, heads=12, optimizer="drop") / shard_name(2))["optimizer"] is None


@pytest.mark.parametrize(("key", "expected"), [("", "dtype=bf16"), ("optimizer", "dtype=bf16,optimizer=drop")])
def test_inspect_suggests_dropping_only_an_optimizer_that_is_there(ckptfs, tmp_path, key, expected):
    weights, optimizer = get_state_dict(*trained_module(Gpt(layers=1, dtype=torch.float32)))
    dcp.save({"model": weights} | ({key: optimizer} if key else {}), checkpoint_id=tmp_path / "src")
    views = json.loads(ckptfs.run("inspect", "--json", tmp_path / "src", "-o", "qkv=blocks").stdout)["views"]
    assert [view["options"] for view in views if view["purpose"] == "halve its size"] == [expected]


def test_optimizer_state_by_position_is_refused(ckptfs, tmp_path):
    module, optimizer = trained_module(Gpt(layers=1, dtype=torch.float32))
    dcp.save({"model": module.state_dict(), "adam": optimizer.state_dict()}, checkpoint_id=tmp_path / "src")
    ckptfs.refuses(tmp_path / "src", "adam.state.0.exp_avg", "optimizer=drop", mp=2, qkv="blocks")
    assert load(ckptfs.mount(tmp_path / "src", mp=2, qkv="blocks", optimizer="drop") / shard_name(0))["adam"] is None


def chunks_of(metadata):
    return metadata.state_dict_metadata[DENSE].chunks


def resize(chunk, change):
    chunk.sizes = torch.Size(size + change * (size < 48) for size in chunk.sizes)


def store(**fields):
    return lambda metadata: vars(ranges_of(metadata)[0]).update(fields)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda metadata: chunks_of(metadata).pop(2), "leave a gap"),
        (lambda metadata: chunks_of(metadata).clear(), "leave a gap"),
        (lambda metadata: resize(chunks_of(metadata)[4], -1), "leave a gap"),
        (lambda metadata: resize(chunks_of(metadata)[1], 1), "overlap"),
        (lambda metadata: resize(chunks_of(metadata)[4], 1), "reach outside"),
        (lambda metadata: chunks_of(metadata).append(chunks_of(metadata)[0]), "listed twice"),
        (store(transform_descriptors=["stream.zstd/1"]), "encoded as stream.zstd/1"),
        (store(relative_path="../src/__0_0.distcp"), "no file inside its folder"),
        (store(relative_path="/src/__0_0.distcp"), "no file inside its folder"),
        (store(offset=2**63 - 1, length=2**63 - 1), "cut off"),
        (store(length=-1), "not a number of bytes"),
    ],
)
def test_bad_metadata_is_refused(ckptfs, copy, edit, words):
    edit_metadata(copy, edit)
    ckptfs.refuses(copy, DENSE, words, mp=2)


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-10])


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("__3_0.distcp", lambda path: path.unlink(), "it is missing"),
        ("__3_0.distcp", cut_off, "cut off"),
        (".metadata", lambda path: path.unlink(), "finish the download or the save"),
        (".metadata", cut_off, "cut off"),
        (".metadata", lambda path: path.write_text("version https://git-lfs"), "git lfs pull"),
        (".metadata", lambda path: path.write_bytes(pickle.dumps({})), "no state_dict_metadata"),
    ],
)
def test_bad_files_are_refused(ckptfs, copy, name, damage, words):
    damage(copy / name)
    ckptfs.refuses(copy, name, words, mp=2)


def test_a_chunk_unlike_its_description_is_never_served(ckptfs, copy):
    def misplace(metadata):
        vars(ranges_of(metadata)[0]).update(vars(ranges_of(metadata, "rng")[0]))

    edit_metadata(copy, misplace)
    result = ckptfs.run("export", copy, copy.parent / "out", *ckptfs.options(mp=1), status=1)
    assert DENSE in result.stderr and "uint8 [9]" in result.stderr


def test_safetensors_chunks_are_refused(ckptfs, tmp_path):
    writer = dcp.FileSystemWriter(tmp_path / "src", serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save({"model": MODEL.shard(1, 0)}, storage_writer=writer)
    ckptfs.refuses(tmp_path / "src", "safetensors", "TORCH_SAVE", mp=2)
