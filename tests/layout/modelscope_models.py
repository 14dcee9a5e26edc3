"""ModelScope's own model classes and loaders, on a CPU.

They build on megatron_util, which no registry has. Its stand-in here has layers that only hold a rank's piece
and know how it is cut; the names, the shapes and the choice of layer all come from ModelScope's code. With one
rank they also compute.
"""

import importlib
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import transformers.modeling_utils  # noqa: F401  (first, so that it takes no stand-in for the real thing)
from torch import nn
from torch.nn import functional as F

from support.models import noise, piece

job = SimpleNamespace(mp=1, rank=0, library="v3")


class Parallel(nn.Module):
    def __init__(self, shape, axis, sections=1, bias=True, moe=False, enable_expert_tensor_parallelism=False):
        super().__init__()
        is_cut = enable_expert_tensor_parallelism or not moe
        self.cuts = {"weight": (axis, sections), "bias": (0, sections) if axis == 0 else None} if is_cut else {}
        self.weight = nn.Parameter(piece(torch.zeros(shape), axis, job.mp if is_cut else 1, 0))
        self.bias = nn.Parameter(torch.zeros(len(self.weight))) if bias else None
        self.skip_bias_add = False

    def forward(self, values):
        if not values.is_floating_point():
            return F.embedding(values, self.weight)
        if job.library == "v1":
            return F.linear(values, self.weight, self.bias)
        if self.skip_bias_add:
            return F.linear(values, self.weight), self.bias
        return F.linear(values, self.weight, self.bias), None


def linear(axis):
    def build(input_size, output_size, stride=1, **how):
        passed = {key: how[key] for key in ["bias", "moe", "enable_expert_tensor_parallelism"] if key in how}
        layer = Parallel((output_size, input_size), axis, stride, **passed)
        layer.skip_bias_add = how.get("skip_bias_add")
        return layer

    return build


def attention(**layers):
    """PLUG's attention modules, with the layers that AliceMind's PLUG/mpu/transformer.py gives them."""

    def build(hidden_size, **_):
        return nn.ModuleDict(
            {
                name: Parallel((sections * hidden_size, hidden_size), int(name == "dense"), sections)
                for name, sections in layers.items()
            }
        )

    return build


def layer_norm(size, eps=1e-5, **_):
    return nn.LayerNorm(size, eps)


def softmax(_fp16, _bf16, _mask_type, _fused, apply_mask, _in_fp32, scale):
    return lambda scores, mask: apply_mask(scores * (scale or 1), mask).softmax(-1)


def stand_in():
    library = MagicMock(LayerNorm=layer_norm, FusedLayerNorm=layer_norm, unwrap_model=lambda model, _: model)
    library.FusedScaleMaskSoftmax = softmax
    library.bias_gelu_impl = lambda values, bias: F.gelu(values + bias, approximate="tanh")  # as Megatron's
    library.get_global_memory_buffer().get_tensor = lambda shape, *_: torch.zeros(shape)
    library.mpu.LinearWithGradAccumulationAndAsyncCommunication.apply = lambda *operands: F.linear(*operands[:3])
    library.mpu.configure_mock(
        ColumnParallelLinear=linear(0),
        RowParallelLinear=linear(1),
        VocabParallelEmbedding=lambda rows, columns, **_: Parallel((rows, columns), 0, bias=False),
        BertParallelSelfAttention=attention(query_key_value=3),
        GPT2ParallelSelfAttention=attention(query_key_value=3, dense=1),
        PalmParallelCrossAttention=attention(query=1, key_value=2, dense=1),
        split_tensor_along_last_dim=lambda tensor, parts: tensor.chunk(parts, -1),
        make_viewless_tensor=lambda inp, **_: inp,
        copy_to_model_parallel_region=lambda tensor: tensor,
        gather_from_tensor_model_parallel_region=lambda tensor: tensor,
        divide=lambda whole, parts: whole // parts,
        get_tensor_model_parallel_world_size=lambda: job.mp,
        get_model_parallel_world_size=lambda: job.mp,
        get_tensor_model_parallel_rank=lambda: job.rank,
        get_model_parallel_rank=lambda: job.rank,
        get_expert_parallel_rank=lambda _: 0,
    )
    return library


def import_all(*names):
    parts = ["", ".global_vars", ".model", ".model.fused_softmax", ".utils", ".fp16"]
    library = stand_in()
    absent = {f"megatron_util{part}": library for part in parts} | {"apex.normalization.fused_layer_norm": library}
    absent |= {name: MagicMock() for name in ["deepspeed", "scipy.special"]}
    absent["modelscope.utils.streaming_output"] = MagicMock(StreamingOutputMixin=object)
    absent["modelscope.trainers.trainer"] = MagicMock()
    before = {name: sys.modules[name] for name in absent if name in sys.modules}
    sys.modules.update(absent)
    try:
        return [importlib.import_module(f"modelscope.{name}") for name in names]
    finally:
        for name in absent:
            del sys.modules[name]
        sys.modules.update(before)


gpt3, gpt_moe, plug, mglm, mglm_utils, hook = import_all(
    "models.nlp.gpt3.distributed_gpt3",
    "models.nlp.gpt_moe.distributed_gpt_moe",
    "models.nlp.plug.backbone",
    "models.nlp.mglm.model.modeling_glm",
    "models.nlp.mglm.utils",
    "trainers.hooks.distributed.megatron_hook",
)

# The hook looks for this method in a class that no longer has it.
hook.LoadCheckpointHook.load_trainer_state = hook.CheckpointProcessor.load_trainer_state

CONFIG = {"vocab_size": 96, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 12}
CONFIG |= {"max_position_embeddings": 8, "intermediate_size": 120}


def moe_config(cut):
    return CONFIG | {"num_experts": [3], "enable_expert_tensor_parallelism": cut}


def moe_model(cut):
    config = gpt_moe.GPTMoEConfig(**moe_config(cut))
    config.moe_expert_parallel_size = 1  # it has counted the GPUs
    return gpt_moe.GPTMoEModel(config)


MODELS = {
    "gpt3": lambda: gpt3.GPT3Model(gpt3.GPT3Config(**CONFIG)),
    "moe-cut": lambda: moe_model(cut=True),
    "moe-whole": lambda: moe_model(cut=False),
    "plug": lambda: plug.PlugModel(plug.PlugNLUConfig(**CONFIG, dec_hidden_layers=1)),
    "mglm": lambda: mglm.GLMModel(1, 96, 64, 16, 0, 0, 0, 8, 0, False, block_position_encoding=True, spell_length=2),
    "glm-gpt2": lambda: mglm.GLMModel(2, 96, 64, 16, 0, 0, 0, 8, 0, False),
    "mglm-relative": lambda: mglm.GLMModel(1, 96, 64, 16, 0, 0, 0, 8, 0, False, relative_encoding=True),
}


def empty(kind, mp, rank):
    """One rank's model, which the loaders take for the running job's from now on."""
    job.mp, job.rank = mp, rank
    return MODELS[kind]()


def share(model, name, parameter, label=""):
    """The running rank's piece of a whole tensor that depends on the parameter's name and the label alone."""
    path, _, key = name.rpartition(".")
    cut = getattr(model.get_submodule(path), "cuts", {}).get(key)
    if getattr(parameter, "model_parallel", False):
        cut = (0, 1)
    if not cut:
        return noise(name + label, *parameter.shape)
    axis, sections = cut
    shape = [size * job.mp if index == axis else size for index, size in enumerate(parameter.shape)]
    return piece(noise(name + label, *shape), axis, job.mp, job.rank, sections)


def filled(kind, mp, rank, label=""):
    model = empty(kind, mp, rank)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(share(model, name, parameter, label))
    return model
