"""Megatron-LM's own `pretrain` and `load_checkpoint`, on the CPU.

    python megatron_job.py train  RANKS --tensor-model-parallel-size 2 --exit-interval 3 --save ckpt
    python megatron_job.py logits RANKS --use-checkpoint-args --load ckpt

Everything after RANKS is Megatron's command line. `train` prints {"step": N, "loss": X} for each step; the data
depends on the sample's number alone, so every layout follows one curve. `logits` builds the model, loads --load
and prints {"logits": [[...], ...]} for the tokens 3 to 18. `prediction` prints the {"loss": X} of its multi-token
prediction for them, and `load` the {"seconds": X} that loading takes. Megatron's own output goes to stderr.

With no arguments it reads such command lines from stdin, as lists in JSON, and ends the output of each with
{"status": N}. Its imports, which take most of a job's time, are then paid once.

It needs megatron-core 0.21.0, whose wheel holds megatron.training; scripts/python-env puts that in a folder of its own.

Transformer Engine needs a GPU, so the layers are the local ones. With --te-keys they save and load torch_dist
tensors under its keys. There is no dropout and no sequence parallelism, without which experts train only at
tensor-parallel size 1.
"""

# ruff: noqa: E402

import argparse
import importlib
import json
import os
import sys
import tempfile
import time
import traceback
import typing
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
import torch.multiprocessing
import typing_extensions

sys.path.insert(0, str(Path(sys.prefix) / "megatron-0.21.0"))
typing.override = typing_extensions.override  # All that Megatron needs of Python 3.12.
os.environ.update(TORCHDYNAMO_DISABLE="1", CUDA_VISIBLE_DEVICES="")
warnings.simplefilter("ignore")

from megatron.core import parallel_state, tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import multi_latent_attention, multi_token_prediction
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.mla_qk_norm_config import QKNormConfigResolver
from megatron.core.transformer.transformer_layer import TransformerLayer
from megatron.training import checkpointing, get_args, get_run_config, global_vars, training
from megatron.training.argument_utils import (
    ArgumentGroupFactory,
    gpt_config_from_args,
    pretrain_cfg_container_from_args,
)
from megatron.training.arguments import add_megatron_arguments, parse_and_validate_args
from megatron.training.callbacks import Callback

RESULTS = os.fdopen(os.dup(1), "w")
TOKENS = torch.arange(3, 19)[None]
ON_CPU = """
    --transformer-impl local --distributed-backend gloo --use-cpu-initialization --num-workers 0
    --no-masked-softmax-fusion --no-bias-swiglu-fusion --no-bias-dropout-fusion --no-rope-fusion
    --no-persist-layer-norm --no-gradient-accumulation-fusion --attention-dropout 0 --hidden-dropout 0
    --tokenizer-type NullTokenizer --seq-length 16 --micro-batch-size 2 --global-batch-size 4
    --train-iters 6 --lr 0.01 --eval-iters 0 --eval-interval 1000 --save-interval 1000 --no-one-logger
"""


def on_cpu(call):
    def moved(value):
        return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

    def called(*args, pin_memory=False, **how):
        if "device" in how:
            how["device"] = "cpu" if how["device"] == 0 else moved(how["device"])
        return call(*map(moved, args), **how)

    return called


def stand_in_for_cuda():
    """Megatron names the device, its streams and its generator outright. With no dropout, nothing draws from that."""
    cuda = torch.cuda
    cuda.current_device = lambda: 0
    cuda.is_available = cuda.is_current_stream_capturing = lambda: False
    cuda.device_count = lambda: 1
    cuda.get_rng_state = lambda *_, **__: torch.zeros(16, dtype=torch.uint8)
    cuda.get_device_properties = lambda *_: MagicMock(major=9)
    cuda.memory_stats = lambda *_: {}
    for name in ("Stream", "Event", "current_stream", "default_stream", "stream", "synchronize", "set_rng_state"):
        setattr(cuda, name, MagicMock())
    torch.Tensor.cuda = torch.Tensor.pin_memory = torch.nn.Module.cuda = lambda self, *_, **__: self
    torch.Tensor.to, torch.Tensor.new_empty = on_cpu(torch.Tensor.to), on_cpu(torch.Tensor.new_empty)
    torch.Tensor.record_stream = MagicMock()
    cast = torch.Tensor.type
    torch.Tensor.type = lambda tensor, *to: cast(tensor, *to) if to else cast(tensor).replace(".", ".cuda.")
    for name in ("tensor", "zeros", "ones", "empty", "arange", "full"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    tensor_parallel.random._set_cuda_rng_state = MagicMock()
    tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *_: nullcontext()
    training.initialize_megatron = partial(training.initialize_megatron, True, skip_dependency_compilation=True)
    training.set_jit_fusion_options = training.warmup_training_kernels = training.report_memory = MagicMock()


def stand_in_for_nccl():
    """Megatron turns the experts' token counts into lists only where they lie on a GPU."""
    exchange = dist.all_to_all_single

    def all_to_all_single(*tensors, **how):
        return exchange(*tensors, **{k: v.tolist() if torch.is_tensor(v) else v for k, v in how.items()})

    dist.all_to_all_single = all_to_all_single


def stand_in_for_fused_adam():
    """Over torch's Adam, the distributed optimizer needs state before a load, and shares one step count after."""
    describe, load = DistributedOptimizer.state_dict, DistributedOptimizer.load_state_dict

    def state_dict(self):
        if not self.optimizer.state:
            self._init_optimizer_states_with_dummy_values()
        return describe(self)

    def load_state_dict(self, saved):
        load(self, saved)
        for state in self.optimizer.state.values():
            state["step"] = state["step"].clone()

    DistributedOptimizer.state_dict, DistributedOptimizer.load_state_dict = state_dict, load_state_dict


def allow_deepseek():
    """Two modules test for classes of Transformer Engine, and the local attention has no argument for narrow values."""
    multi_latent_attention.QuantizedTensor = ()
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False
    build = DotProductAttention.__init__

    def init(self, *args, k_channels=None, v_channels=None, **how):
        build(self, *args, **how)
        if v_channels:
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition

    DotProductAttention.__init__ = init


def allow_plain_queries():
    """With no q_lora_rank, 0.21 wants a norm on Q that DeepSeek-V2-Lite lacks. This builds the layers as 0.16 did."""
    resolve = QKNormConfigResolver.resolve

    def resolved(self):
        if self.has_q_lora:
            return resolve(self)
        names = "linear_q_proj", "linear_q_up_proj", "linear_kv_up_proj", "q_layernorm", "kv_layernorm"
        return {name: getattr(self.submodules, name) for name in names}

    QKNormConfigResolver.resolve = resolved


def use_te_keys():
    """Files each norm under the key that Transformer Engine's layers give it, and loads it from no other."""
    local = TransformerLayer.sharded_state_dict

    def sharded_state_dict(layer, *args, **how):
        fused = {"input_layernorm": "self_attention.linear_qkv"}
        if layer.config.multi_latent_attention:
            fused = {f"self_attention.{x}_layernorm": f"self_attention.linear_{x}_up_proj" for x in ("q", "kv")}
        if not layer.is_moe_layer:
            fused["pre_mlp_layernorm"] = "mlp.linear_fc1"
        layer.submodules_config.sharded_state_dict_keys_map = {f"{k}.": f"{v}.layer_norm_" for k, v in fused.items()}
        return local(layer, *args, **how)

    TransformerLayer.sharded_state_dict = sharded_state_dict
    checkpointing.remap_sharded_state_dict_for_load = MagicMock()


def report(**values):
    if dist.get_rank() == dist.get_world_size() - 1:
        print(json.dumps(values), file=RESULTS, flush=True)


def forward(model, tokens, **more):
    length = tokens.shape[1]
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    return model(tokens, torch.arange(length).expand_as(tokens), future, **more)


class Counting(torch.utils.data.Dataset):
    """Sample N counts upward from N in steps of 1 to 3, which a tiny model learns quickly."""

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        args = get_args()
        return (index + torch.arange(args.seq_length + 1) * (index % 3 + 1)) % args.vocab_size


def datasets(_sizes, vp_stage=None):
    return Counting(), None, None


datasets.is_distributed = True


def step(batches, model):
    tokens = next(batches)

    def mean_loss(losses):
        return losses.mean(), {"loss": losses.mean().detach().view(1)}

    return forward(model, tokens[:, :-1].contiguous(), labels=tokens[:, 1:].contiguous()), mean_loss


class Watch(Callback):
    def on_train_start(self, context):
        if "--te-keys" in sys.argv:  # What is saved names the layers that its keys belong to.
            get_args().transformer_impl = get_run_config().model.transformer_impl = "transformer_engine"

    def on_train_step_end(self, context):
        if context.loss_dict:
            loss = context.loss_dict["loss"] / parallel_state.get_data_parallel_world_size()
            dist.all_reduce(loss, group=parallel_state.get_data_parallel_group())
            report(step=context.train_state.iteration + 1, loss=loss.item())


def train(config):
    training.pretrain(config, datasets, ModelType.encoder_or_decoder, step, callbacks=[Watch()])


def built_model(config):
    training.initialize_megatron(training=True)
    config.model.parallel_output = False
    model = config.model.get_builder_cls()(config.model).build_model(ProcessGroupCollection.use_mpu_process_groups())
    return model


def loaded_model(config):
    model = built_model(config)
    checkpointing.load_checkpoint([model], None, None)
    return model


def load(config):
    model = built_model(config)
    start = time.perf_counter()
    checkpointing.load_checkpoint([model], None, None)
    report(seconds=time.perf_counter() - start)


@torch.no_grad()
def logits(config):
    model = loaded_model(config).eval()
    if not model.pre_process:
        hidden = torch.empty(TOKENS.shape[1], 1, model.config.hidden_size)
        dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
        model.set_input_tensor(hidden)
    output = forward(model, TOKENS)
    if model.post_process:
        report(logits=output[0].tolist())
    else:
        dist.send(output.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())


def prediction(config):
    model = loaded_model(config)
    losses = []
    compute = model.compute_language_model_loss
    model.compute_language_model_loss = lambda *args: losses.append(compute(*args)) or losses[-1].clone()
    forward(model, TOKENS, labels=TOKENS + 1)
    report(loss=losses[0][:, :-1].mean().item())


def own_flags(parser):
    parser.add_argument("--te-keys", action="store_true")
    parser.add_argument("--beta-fast", type=float, default=32)
    parser.add_argument("--beta-slow", type=float, default=1)
    return parser


def rank_main(rank, ranks, store, mode):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo", CUDA_DEVICE_MAX_CONNECTIONS="1")
    os.dup2(2, 1)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    stand_in_for_cuda()
    stand_in_for_nccl()
    stand_in_for_fused_adam()
    allow_deepseek()
    allow_plain_queries()
    args = parse_and_validate_args(own_flags)
    if vars(args).pop("te_keys"):
        use_te_keys()
    config = pretrain_cfg_container_from_args(args, gpt_config_from_args(args))
    global_vars.set_run_config(config)
    mode(config)


def run(mode, ranks, *flags):
    sys.argv[1:] = [*ON_CPU.split(), *flags]
    with tempfile.TemporaryDirectory() as folder:
        modes = {call.__name__: call for call in (train, logits, prediction, load)}
        arguments = int(ranks), f"{folder}/store", modes[mode]
        torch.multiprocessing.start_processes(rank_main, arguments, int(ranks), start_method="fork")


def prepare_for_many():
    """Each rank would import the tokenizers, and parse the source of every configuration class for its help texts."""
    importlib.import_module("megatron.core.tokenizers.text")
    parse = ArgumentGroupFactory._get_field_docstrings
    parsed = {}
    ArgumentGroupFactory._get_field_docstrings = lambda self, kind: (
        parsed.get(kind) or parsed.setdefault(kind, parse(self, kind))
    )
    add_megatron_arguments(argparse.ArgumentParser())


def serve():
    prepare_for_many()
    for line in sys.stdin:
        status = 0
        try:
            run(*json.loads(line))
        except (torch.multiprocessing.ProcessExitedException, torch.multiprocessing.ProcessRaisedException):
            traceback.print_exc()
            status = 1
        print(json.dumps({"status": status}), file=RESULTS, flush=True)


if __name__ == "__main__":
    run(*sys.argv[1:]) if sys.argv[1:] else serve()
