"""The descriptors of DeepSpeed's inference engine, with its own code to cut and pair the tensors."""

import json
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from deepspeed.module_inject.auto_tp import ReplaceWithTensorSlicing
from deepspeed.module_inject.replace_module import GroupQuantizer
from deepspeed.runtime.state_dict_factory import SDLoaderFactory

from support.models import noise
from support.trees import assert_same, load

HIDDEN, HEADS, PARTS = 24, 12, 3
DESCRIPTOR = "ds_inference_config.json"
BLOCK = {  # the shape, and the axis that is cut
    "norm_w": ((HIDDEN,), None),
    "attention.attn_qkvw": ((HIDDEN, 3 * HIDDEN), 1),
    "attention.attn_qkvb": ((3 * HIDDEN,), 0),
    "attention.attn_ow": ((HIDDEN, HIDDEN), 0),
    "attention.attn_ob": ((HIDDEN,), None),
    "mlp.attn_nw": ((HIDDEN,), None),
    "mlp.inter_w": ((HIDDEN, 4 * HIDDEN), 1),
    "mlp.inter_b": ((4 * HIDDEN,), 0),
    "mlp.output_w": ((4 * HIDDEN, HIDDEN), 0),
    "mlp.output_b": ((HIDDEN,), None),
}


def injected(kind, name, layer, mp, rank):
    """A rank's tensor, cut as the model's container does it."""
    shape, axis = BLOCK[name]
    slicer = ReplaceWithTensorSlicing(mp_size=mp)
    slicer.gpu_index = rank
    mine = torch.empty([size // mp if i == axis else size for i, size in enumerate(shape)], dtype=torch.half)
    whole = noise(f"{layer}.{name}", *shape, dtype=torch.half)
    in_blocks = "qkv" in name and kind != "bloom"
    return (slicer.strided_copy(mine, whole, num_splits=3) if in_blocks else slicer.copy(mine, whole)).data.clone()


def tensor_files(kind, mp):
    embedding = "word_embeddings_layernorm" if kind == "bloom" else "wte"
    files = {"non-tp.pt": OrderedDict({f"transformer.{embedding}.weight": noise("words", 7, HIDDEN).half()})}
    for part in range(PARTS):
        for rank in range(mp):
            names = BLOCK if part < PARTS - 1 else ()  # the last parts are often empty
            files[f"tp_{rank:02d}_{part:02d}.pt"] = OrderedDict(
                (f"transformer.h.{part}.{name}", injected(kind, name, part, mp, rank)) for name in names
            )
    return files


def descriptor(kind, folder, mp):
    parts = [f"tp_{rank:02d}_{part:02d}.pt" for part in range(PARTS) for rank in range(mp)]
    return {
        "type": kind,
        "base_dir": str(folder),
        "checkpoints": {"non_tp": ["non-tp.pt"], "tp": parts},
        "version": 1.0,
        "parallelization": "tp",
        "tp_size": mp,
        "dtype": "float16",
    }


def save(folder, kind, mp, convert=lambda tensor: tensor):
    folder.mkdir()
    for name, state in tensor_files(kind, mp).items():
        torch.save(
            OrderedDict((key, convert(value) if ".h." in key else value) for key, value in state.items()), folder / name
        )
    (folder / DESCRIPTOR).write_text(json.dumps(descriptor(kind, "/where/it/was/saved", mp)))
    (folder / "config.json").write_text(json.dumps({"n_head": HEADS}))
    return folder


def paired(q_int8):
    def convert(tensor):
        if tensor.dim() == 1:
            return tensor
        weight = GroupQuantizer(q_int8=q_int8).quantize(tensor)
        return [weight, weight.scale]

    return convert


@pytest.mark.parametrize("kind", ["bloom", "ds_model"])
def test_parts_equal_those_that_deepspeed_cuts(ckptfs, tmp_path, kind):
    source = save(tmp_path / "src", kind, 4)
    mount = ckptfs.mount(source)
    for mp in (1, 6, 12):
        view = mount / f"mp{mp}"
        assert SDLoaderFactory.get_sd_loader_json(str(view / DESCRIPTOR), None) == descriptor(kind, view, mp)
        files = {path.name: load(path) for path in view.glob("*.pt")}
        assert_same(files, tensor_files(kind, mp), ordered=False)
    ckptfs.refuses(source, "12 attention heads", mp=8)


def test_weights_stay_paired_with_their_idle_scales(ckptfs, tmp_path):
    mount = ckptfs.mount(save(tmp_path / "src", "bloom", 2, paired(False)) / DESCRIPTOR, mp=3, dtype="fp32")
    weight, scale = load(mount / "tp_02_01.pt")["transformer.h.1.mlp.inter_w"]
    assert_same(weight.data, injected("bloom", "mlp.inter_w", 1, 3, 2).float())
    assert scale.shape == weight.scale.shape == (1,)
    assert json.loads((mount / DESCRIPTOR).read_text())["dtype"] == "float32"


def test_int8_weights_keep_their_size(ckptfs, tmp_path):
    source = save(tmp_path / "src", "ds_model", 2, paired(True))
    ckptfs.refuses(source, "int8", "valid sizes: 2", mp=1)
    assert_same(load(ckptfs.mount(source, mp=2) / "tp_01_00.pt"), load(source / "tp_01_00.pt"))


def test_files_of_whole_tensors_serve_any_size(ckptfs, tmp_path):
    source = tmp_path / "src"
    source.mkdir()
    files = {
        f"pytorch_model-{i}.bin": {f"h.{i}.self_attention.query_key_value.weight": noise(str(i), 12, 4)} for i in (0, 1)
    }
    for name, state in files.items():
        torch.save(state, source / name)
    (source / "list.json").write_text(json.dumps({"type": "BLOOM", "checkpoints": list(files), "version": 1.0}))
    mount = ckptfs.mount(source, mp=4)
    listed = SDLoaderFactory.get_sd_loader_json(str(mount / "list.json"), None)["checkpoints"]
    assert listed == [str(mount / name) for name in files]
    assert_same({Path(path).name: load(path) for path in listed}, files)


def test_damaged_descriptors(ckptfs, tmp_path):
    source = save(tmp_path / "src", "bloom", 2)
    for change, words in [
        ({"tp_size": 4}, "lists 6 shards, but its tp_size is 4"),
        ({"tp_size": 3}, "do not belong together"),
        ({"type": "other"}, '"ds_model"'),
    ]:
        (source / DESCRIPTOR).write_text(json.dumps(descriptor("bloom", source, 2) | change))
        ckptfs.refuses(source, words, mp=1)
    (source / DESCRIPTOR).write_text(json.dumps(descriptor("bloom", source, 2)))
    (source / "tp_01_01.pt").unlink()
    ckptfs.refuses(source, "tp_01_01.pt", "missing", mp=1)
