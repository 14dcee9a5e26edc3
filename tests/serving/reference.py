"""Quantized folders as compressed-tensors and DeepSeek write them, made without ckptfs."""

import re
import shutil

import torch
from compressed_tensors.compressors import pack_to_int32
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme, quantize
from compressed_tensors.quantization.utils import calculate_qparams
from compressed_tensors.utils import is_match
from safetensors.torch import save_file

from serving.tiny import edit_json

PRESETS = {"fp8": "FP8_DYNAMIC", "w8a16": "W8A16", "w4a16": "W4A16"}
BLOCK_CONFIG = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def preset(quant, **changes):
    scheme = preset_name_to_scheme(PRESETS.get(quant, quant), ["Linear"])
    return scheme.model_copy(update={"weights": scheme.weights.model_copy(update=changes)})


def declared_scheme(block, module):
    """The one that a compressed-tensors config gives a linear module, if any."""
    parsed, linear = QuantizationConfig.model_validate(block), torch.nn.Linear(1, 1)
    return next((s for s in parsed.config_groups.values() if is_match(module, linear, s.targets, parsed.ignore)), None)


def projections(names):
    return [name for name in names if re.search(r"(_proj(_with_mqa)?|\.w[123])\.weight$", name)]


def in_groups(weight, how):
    if how.strategy == "tensor":
        return weight.reshape(1, 1, -1)
    return weight.unflatten(1, (-1, how.group_size or weight.shape[1]))


def codes_and_scales(weight, how):
    groups = in_groups(weight, how)
    scales, _ = calculate_qparams(groups.amin(2), groups.amax(2), how)
    return quantize(weight, scales, None, how, dtype=how.pytorch_dtype()), scales


def stored_form(weight, how):
    """The tensors that stand for a weight, by their suffixes."""
    codes, scales = codes_and_scales(weight, how)
    scales = scales.flatten() if how.strategy == "tensor" else scales
    if how.type == "float":
        return {"": codes, "_scale": scales}
    return {"_packed": pack_to_int32(codes, how.num_bits), "_scale": scales, "_shape": torch.tensor(weight.shape)}


def compress(weight, how):
    """Those, and the values that they stand for."""
    codes, scales = codes_and_scales(weight, how)
    return stored_form(weight, how), (in_groups(codes.to(scales.dtype), how) * scales[..., None]).view_as(weight)


def to_blocks(weight, size=(128, 128), scale_type=torch.float32, dtype=None):
    """The same for block FP8, whose blocks at the edges may be smaller."""

    def spread(scales):
        return (
            scales.float().repeat_interleave(size[0], 0).repeat_interleave(size[1], 1)[: len(weight), : weight.shape[1]]
        )

    largest = torch.nn.functional.max_pool2d(weight.float().abs()[None], size, ceil_mode=True)[0]
    scales = torch.where(largest > 0, largest / 448, 1).to(scale_type)
    codes = (weight.float() / spread(scales)).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"": codes, "_scale_inv": scales}, (codes.float() * spread(scales)).to(dtype or weight.dtype)


def encode_all(whole, encode, names=None):
    """The stored tensors of a model, and the model that they stand for."""
    stored, values = dict(whole), dict(whole)
    for name in projections(whole) if names is None else names:
        parts, values[name] = encode(stored.pop(name))
        stored |= {name + suffix: part.contiguous() for suffix, part in parts.items()}
    return stored, values


def save_like(original, folder, tensors, **config):
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors"), copy_function=shutil.copyfile)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", **config)
    return folder


def assert_same_bits(got, want):
    assert sorted(got) == sorted(want)
    for name, tensor in want.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(*(each.contiguous().view(-1).view(torch.uint8) for each in (got[name], tensor))), name
