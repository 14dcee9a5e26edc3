"""One small, ordinary checkpoint of every family and layout, for properties that must hold for them all.

Each has the same bytes on every processor, so that the digests of its views can be pinned.
"""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp

from convert.test_llama import save_meta
from convert.tiny import randomize, saved, tiny
from jobs import pipe_job
from jobs.launch import launch
from layout import test_modelscope, test_pipeline_inference, test_sat, test_signs
from layout.megatron_models import Job, Megatron
from layout.modelscope_models import filled
from layout.pipeline_models import Pipe
from layout.test_distributed_megatron import Run
from layout.test_glm_130b import save_quantized
from layout.test_megatron_core import WIDE, save_job
from layout.test_megatron_state import Training as MegatronTraining
from optimizer import made_up
from pretraining.models import build
from support.models import Gpt, noise, save_files
from support.trees import load, tensors_in


def exact_noise(*shape, generator=None, **how):
    """torch.randn rounds differently on some processors. Random integers do not."""
    shape = shape[0] if len(shape) == 1 and not isinstance(shape[0], int) else shape
    return torch.randint(-4096, 4096, shape, generator=generator) / 2048


def replace_trained_values(folder):
    """Training rounds differently too. Storages that were equal stay so, and counters stay as they are."""
    numbers = {}
    for path in sorted(folder.rglob("*.pt*")):
        state = load(path)
        floats = (tensor for _, tensor in tensors_in(state) if tensor.is_floating_point() and tensor.numel() > 1)
        for tensor in {tensor.untyped_storage().data_ptr(): tensor for tensor in floats}.values():
            storage = tensor.new_empty(0).set_(tensor.untyped_storage())
            number = numbers.setdefault(storage.numpy().tobytes(), len(numbers))
            storage.copy_(noise(str(number), len(storage)))
        torch.save(state, path)


@dataclass
class Source:
    write: Callable  # into a new folder; returns another path if that is the source
    sizes: list  # views at other sizes, as options; the first has an mp above 1
    given: dict = field(default_factory=dict)  # what its files do not say
    targets: tuple = ()  # the values of as= that it allows
    quant: tuple = ("int8", "row8", "row4")
    is_quantized: bool = False

    def save(self, folder):
        """Returns the path to mount."""
        with mock.patch("torch.randn", exact_noise):
            return self.write(folder) or folder


SOURCES = {}


def source(*sizes, **more):
    def register(save):
        SOURCES[save.__name__] = Source(save, list(sizes), **more)
        return save

    return register


JOB = {"qkv": "interleaved", "heads": 4, "vocab": 67, "vocab_multiple": 8}
MADE_UP = {"heads": 12, "vocab": 90, "vocab_multiple": 4}
ROWS = ("row8", "row4")

# ---- One file a rank ----


@source({"mp": 3})
def glm(folder):
    Gpt(head="tied").save_tag(folder, 4)


@source({"mp": 2})
def megatron_names_with_arguments(folder):
    extra = {"args": Namespace(num_attention_heads=12, hidden_size=48, ffn_hidden_size=192, model_parallel_size=3)}
    Gpt(version=1, head="untied", extra=extra).save(folder, 3, _use_new_zipfile_serialization=False)


@source({"mp": 4}, is_quantized=True)
def glm_130b_in_int4(folder):
    save_quantized(folder, 4, 2)


@source({"mp": 6}, quant=())
def sat(folder):
    kind = "grouped-gated-experts"
    test_sat.save(kind, folder, test_sat.in_one_rank(lambda: test_sat.shards(kind, 2))[2])


@source({"mp": 6}, targets=("hf", "megatron", "deepspeed"))
def modelscope_gpt3(folder):
    test_modelscope.save_model(folder, "gpt3", 4, megatron=test_modelscope.block(4))


@source({"mp": 3}, quant=())
def modelscope_plug_with_trainer_state(folder):
    with mock.patch("time.asctime", lambda: "noon"):
        test_modelscope.save_by_hook(folder, "plug", {"epoch_1": 2})
    replace_trained_values(folder)


@source({"mp": 3}, quant=())
def modelscope_experts(folder):
    test_modelscope.save_moe(folder, "moe-cut", 2)


@source({"mp": 3}, quant=())
def modelscope_gpt_moe_without_experts(folder):
    for rank in range(2):
        path = folder / f"model/mp_rank_{rank:02d}/model_optim_rng.pt"
        path.parent.mkdir(parents=True)
        torch.save({"model": test_modelscope.nested(filled("gpt3", 2, rank).state_dict()), "iteration": 3}, path)
    test_modelscope.write_settings(folder, {"model": {"type": "gpt-moe"}, "megatron": test_modelscope.block(2)})


@source({"mp": 4}, quant=())
def modelscope_mglm(folder):
    save_files(folder / "release", ({"module": filled("mglm", 2, rank).state_dict()} for rank in range(2)))
    (folder / "latest_checkpointed_iteration.txt").write_text("release")
    test_modelscope.write_settings(folder, {"pipeline": {"type": "mglm-text-summarization"}}, {})


@source({"mp": 3}, quant=())
def modelscope_of_another_type(folder):
    Gpt(version=2).save(folder / "model", 2)
    test_modelscope.write_settings(folder, {"model": {"type": "novel"}, "megatron": test_modelscope.block(2)}, {})


@source({"mp": 4}, quant=())
def glm_with_block_positions(folder):
    save_files(folder, ({"module": filled("mglm", 2, rank).state_dict(), "iteration": 3} for rank in range(2)))


@source({"mp": 2}, targets=("hf", "megatron", "llama"), quant=())
def meta_llama(folder):
    save_meta(folder, 0, vocab_size=102, rope_theta=50.0)


@source({"mp": 3}, given={"vocab": 50}, quant=())
def gpt_neox_with_no_pipeline(folder):
    model = Pipe("gpt-neox", blocks=2, gated=True, tied=False)
    save_files(folder, [model.sequential_state(2, rank) for rank in range(2)])
    model.save_config(folder, 2, 0)


@source({"mp": 3}, quant=())
def megatron_deepspeed_with_no_pipeline(folder):
    save_files(folder, [Pipe("megatron-deepspeed", blocks=1).nested_state(2, rank) for rank in range(2)])


@source({"mp": 4}, quant=())
def deepspeed_inference(folder):
    return test_pipeline_inference.save(folder / "model", "ds_model", 2)


# ---- DeepSpeed's optimizers ----


def train_with_zero(folder, stage, **options):
    settings = {"stage": stage, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    launch(2, steps=1, save=folder, zero=stage, config={"zero_optimization": settings}, **options)
    replace_trained_values(folder)


@source({"mp": 6}, given=MADE_UP, quant=())
def fused_adam(folder):
    made_up.save(folder, made_up.Training().files(made_up.Training().fused, 4))


@source({"mp": 2, "dp": 3}, given=JOB, quant=())
def zero_2(folder):
    train_with_zero(folder, 2, freeze="1.mlp")


@source({"mp": 2, "dp": 3}, given=JOB, quant=())
def zero_3(folder):
    train_with_zero(folder, 3, freeze="1.mlp")


@source({"mp": 3, "dp": 5}, given=MADE_UP, quant=())
def zero_in_an_old_spelling(folder):
    made_up.save(folder, made_up.Training().zero_files(2, 3, shapes="nowhere", elastic=True, suffix="optim_states.pt"))


# ---- DeepSpeed's pipelines ----


@source({"mp": 2, "pp": 1, "dp": 2}, {"pp": 3}, given=JOB, quant=())
def pipeline_under_zero(folder):
    launch(2, steps=1, save=folder, train=pipe_job.train, pp=2, zero=1)
    replace_trained_values(folder)


@source({"mp": 3, "pp": 1}, {"pp": 4}, quant=ROWS)
def bloom_layers(folder):
    Pipe("bloom").save(folder, 2, 2)


@source({"mp": 3, "pp": 1}, quant=ROWS)
def megatron_deepspeed_layers(folder):
    Pipe("megatron-deepspeed", kv_heads=6, gated=True, tied=False).save(folder, 2, 2)


@source({"mp": 4, "pp": 3}, given={"vocab": 50}, quant=ROWS)
def gpt_neox_layers(folder):
    Pipe("gpt-neox", summed=True, tied=False).save(folder, 2, 2)


# ---- Megatron-LM ----


@source({"mp": 3, "pp": 3}, {"pp": 3, "vpp": 2}, {"stages": "0:1:6"})
def megatron_core(folder):
    Megatron(names="te", groups=6, gated=True).save(folder, Job(mp=2, pp=2))


@source({"mp": 2, "ep": 3}, quant=ROWS)
def megatron_grouped_experts(folder):
    Megatron(names="te", layers=2, experts=6).save(folder, Job(ep=2))


@source({"mp": 4, "pp": 3})
def megatron_legacy_with_optimizer(folder):
    MegatronTraining(Megatron(names="legacy"), 5).save(folder, Job(mp=2, pp=2))


@source({"mp": 3}, targets=("hf",), quant=())
def megatron_legacy_on_transformer_engine(folder):
    test_signs.save_megatron(folder, 2, test_signs.on_transformer_engine(tiny("gpt2", vocab_size=96)), **test_signs.TE)


@source({"mp": 3, "pp": 1}, quant=("int8", "row8"))
def megatron_distributed_optimizer(folder):
    save_job(Megatron(layers=4, gated=True, **WIDE), Job(pp=2), folder, distributed=True)


@source({"mp": 2, "ep": 1}, {"pp": 1, "ep": 3}, quant=())
def megatron_experts_with_optimizer(folder):
    save_job(Megatron(layers=2, experts=6, biased=False), Job(ep=2), folder, distributed=False)


# ---- Distributed checkpoints ----


@source({"mp": 4, "pp": 2}, {"pp": 2, "vpp": 2, "dialect": "te"}, targets=("megatron",))
def torch_dist(folder):
    Run().save(folder, Job())


@source({"mp": 4}, given={"heads": 12})
def distributed_with_optimizer(folder):
    state = Gpt().state(1, 0)
    moments = {
        name: {"step": torch.tensor(7.0), "exp_avg": noise(name, *whole.shape)}
        for name, whole in state["module"].items()
    }
    groups = [{"lr": 0.1, "params": list(moments)}]
    dcp.save(state | {"optimizer": {"state": moments, "param_groups": groups}}, checkpoint_id=folder, no_dist=True)


@source({"mp": 2}, targets=("hf", "megatron"), quant=())
def distributed_llama_in_an_app(folder):
    model = tiny("llama", vocab_size=96)
    dcp.save({"app": {"model": model.state_dict()}}, checkpoint_id=folder, no_dist=True)
    model.config.save_pretrained(folder)


# ---- Hugging Face ----


def hub_source(model_type, *targets):
    def save(folder):
        saved(tiny(model_type, vocab_size=96), folder, max_shard_size="60KB")

    SOURCES[f"hf_{model_type}"] = Source(save, [{"mp": 2}], targets=("hf", *targets), quant=())


hub_source("llama", "megatron", "llama", "deepspeed")
hub_source("mistral", "megatron")
hub_source("qwen2", "megatron")
hub_source("qwen3", "megatron")
hub_source("gpt2", "megatron", "deepspeed")
hub_source("bloom")
hub_source("gpt_neox")


def later_source(model_type):
    def save(folder):
        randomize(build(model_type)).save_pretrained(folder)

    SOURCES[f"hf_{model_type}"] = Source(save, [{"mp": 2}], targets=("hf", "megatron"), quant=())


for model_type in "qwen2_moe", "deepseek_v3", "phi3":
    later_source(model_type)
