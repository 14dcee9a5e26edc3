"""Which of transformers' causal language models open through as=hf, with no rules.

Each model is saved as two ranks of FSDP would save it, and must come back bit for bit. CKPTFS_CENSUS=all tries every
type instead of a sample, and with `pytest -s` prints the count. A type is left out if it cannot be built tiny, or does
not come back from plain safetensors either.
"""

import os

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from support.trees import assert_same

SAMPLE = (
    "bart bloom deepseek_v3 falcon gemma3 gpt2 gpt_bigcode gpt_oss granite llama mamba2 mixtral phi3 qwen3 qwen3_next"
)
MOST_ELEMENTS = 5_000_000

# The most that a setting may be, by how its name ends. The first that fits applies.
LIMITS = [
    (("vocab_size", "vocab_size_per_layer_input"), 67),
    (("key_value_heads", "kv_heads"), 4),
    (("heads", "n_head", "num_head"), 4),
    (("head_dim", "d_head", "head_size", "kv_channels", "rotary_dim"), 8),
    (("experts_per_tok", "top_k", "topk", "top_k_experts"), 2),
    (("n_group", "n_groups", "topk_group"), 1),
    (("experts",), 4),
    (("layers", "n_layer", "num_blocks", "depth"), 4),
    (("intermediate_size", "ffn_dim", "ffn_hidden_size", "d_inner", "n_inner", "dff", "intermediate_size_mlp"), 48),
    (("hidden_size", "d_model", "n_embd", "_dim", "embedding_size", "_rank", "_width"), 32),
    (("positions", "position_embeddings", "max_seq_len", "n_ctx"), 64),
    (("token_id", "token_index", "pad_index"), 3),
]

# Settings that must agree with others, or whose defaults build no model.
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_ssm": 64}
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
MENDS = {
    "bamba": MAMBA,
    "falcon_h1": MAMBA,
    "granitemoehybrid": MAMBA,
    "mamba2": {"head_dim": 16},
    "dots1": EXPERTS,
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 4},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
}


def shrunk(config):
    """A configuration's settings with every size cut down, those of its parts too."""
    settings = {}
    for key, value in vars(config).items():
        limit = next((limit for endings, limit in LIMITS if key.endswith(endings)), None)
        if isinstance(value, PreTrainedConfig):
            settings[key] = type(value)(**shrunk(value))
        elif limit and type(value) is int:
            settings[key] = min(value, limit)
        elif isinstance(value, list) and len(value) == getattr(config, "num_hidden_layers", None):
            settings[key] = value[:4]
        elif not key.startswith(("_", "ignore_keys")):
            settings[key] = value
    return settings


def tiny(kind):
    """A model in which no tensor has the values that a fresh one would get."""
    default = AutoConfig.for_model(kind)
    config = type(default)(
        **shrunk(default) | MENDS.get(kind, {}) | {"architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]]}
    )
    with torch.device("meta"):
        elements = sum(t.numel() for t in AutoModelForCausalLM.from_config(config).state_dict().values())
    assert elements < MOST_ELEMENTS
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_()
    return model


class Rank(dcp.DefaultSavePlanner):
    """One of two ranks: its half of every tensor's rows. Rank 0 alone writes what has no rows to share."""

    def __init__(self, number, state):
        super().__init__()
        self.pieces, items = {}, []
        for name, whole in state.items():
            halves = whole.chunk(2) if whole.dim() else [whole]
            for piece in halves[number : number + 1]:
                offsets = torch.Size([number * len(halves[0]) if not axis else 0 for axis in range(whole.dim())])
                chunk = ChunkStorageMetadata(offsets, piece.shape)
                data = TensorWriteData(chunk, TensorProperties(whole.dtype), whole.shape)
                items.append(WriteItem(MetadataIndex(f"model.{name}", offsets), WriteItemType.SHARD, tensor_data=data))
                self.pieces[f"model.{name}"] = piece.clone()
        self.plan = SavePlan(items, planner_data={f"model.{name}": ("model", name) for name in state})

    def resolve_data(self, item):
        return self.pieces[item.index.fqn]


def save_distributed(state, folder):
    """The steps of dcp.save, taken for both ranks in one process."""
    ranks = [Rank(number, state) for number in range(2)]
    writer = dcp.FileSystemWriter(folder, sync_files=False)
    writer.set_up_storage_writer(True)
    plans, metadata = ranks[0].create_global_plan([writer.prepare_local_plan(rank.plan) for rank in ranks])
    plans = writer.prepare_global_plan(plans)
    writer.finish(metadata, [writer.write_data(plan, rank).wait() for plan, rank in zip(plans, ranks)])


def gives_back(folder, model):
    assert_same(dict(type(model).from_pretrained(folder).state_dict()), dict(model.state_dict()))


def control(model, folder):
    model.config.save_pretrained(folder)
    state = {name: t.clone(memory_format=torch.contiguous_format) for name, t in model.state_dict().items()}
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    gives_back(folder, model)


def test_every_type_comes_back(ckptfs, tmp_path):
    takes_all = os.environ.get("CKPTFS_CENSUS") == "all"
    opened, failed = [], {}
    for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if takes_all else SAMPLE.split():
        try:
            model = tiny(kind)
            control(model, tmp_path / f"{kind}-control")
        except Exception:
            assert takes_all
            continue
        save_distributed(model.state_dict(), tmp_path / kind)
        model.config.save_pretrained(tmp_path / kind)
        try:
            with ckptfs.mount(tmp_path / kind, strict="on", **{"as": "hf"}) as mount:
                gives_back(mount.path, model)
            opened.append(kind)
        except Exception as error:
            failed[kind] = str(error)
    print(f"{len(opened)} of {len(opened) + len(failed)} types")
    assert not failed, "\n".join(f"{kind}: {error}" for kind, error in failed.items())
