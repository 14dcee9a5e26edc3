"""torch_dist folders that megatron-core wrote, judged by what its own loader makes of them at another size."""

import json
import queue
from argparse import Namespace
from dataclasses import dataclass, field

import pytest
import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.dist_checkpointing.optimizer import make_sharded_optimizer_tensor
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.transformer.transformer_config import TransformerConfig

from layout.megatron_models import TAG, Job, shard_path
from support.docs import commands_for
from support.models import noise
from support.mounts import contents
from support.ranks import run_ranks
from support.sandbox import needs_root, run_in_sandbox
from support.trees import assert_same, load

VOCAB, MULTIPLE = 50, 4


def padded(mp):
    return VOCAB + -VOCAB % (MULTIPLE * mp)


def start_rank(job):
    """Megatron wants a GPU only to wait for it and to exchange a few tensors."""
    torch.Tensor.cuda = lambda tensor: tensor
    filesystem_async._results_queue = queue.Queue()  # or it starts a server, which outlives the rank
    torch.cuda.synchronize = lambda: None
    torch.cuda.current_device = lambda: "cpu"
    parallel_state.initialize_model_parallel(
        job.mp, job.pp, expert_model_parallel_size=job.ep, expert_tensor_parallel_size=job.mp
    )
    return (
        parallel_state.get_tensor_model_parallel_rank(),
        parallel_state.get_pipeline_model_parallel_rank(),
        parallel_state.get_expert_model_parallel_rank(),
    )


@dataclass
class Run:
    gated: bool = False
    tied: bool = True
    experts: int | None = None
    metadata: dict = field(default_factory=dict)
    args: dict = field(default_factory=dict)
    optimizer: bool = False

    def build(self, job):
        args = self.arguments(job)
        config = TransformerConfig(
            num_layers=4,
            hidden_size=16,
            num_attention_heads=8,
            num_query_groups=4,
            ffn_hidden_size=24,
            gated_linear_unit=self.gated,
            add_bias_linear=not self.experts and args.normalization == "LayerNorm",
            normalization=args.normalization,
            num_moe_experts=self.experts,
            tensor_model_parallel_size=job.mp,
            pipeline_model_parallel_size=job.pp,
            expert_model_parallel_size=job.ep,
            pipeline_dtype=torch.float32,
            use_cpu_initialization=True,
        )
        return GPTModel(
            config,
            get_gpt_layer_local_spec(self.experts, normalization=args.normalization),
            position_embedding_type=args.position_embedding_type,
            vocab_size=padded(job.mp),
            max_sequence_length=8,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=self.tied,
        )

    def arguments(self, job):
        arguments = {
            "num_layers": 4,
            "hidden_size": 16,
            "ffn_hidden_size": 24,
            "num_attention_heads": 8,
            "group_query_attention": True,
            "num_query_groups": 4,
            "max_position_embeddings": 8,
            "position_embedding_type": "learned_absolute",
            "normalization": "LayerNorm",
            "norm_epsilon": 1e-5,
            "bias_gelu_fusion": False,
            "swiglu": self.gated,
            "num_experts": self.experts,
            "untie_embeddings_and_output_weights": not self.tied,
            "vocab_size": VOCAB,
            "make_vocab_size_divisible_by": MULTIPLE,
            "padded_vocab_size": padded(job.mp),
            "tensor_model_parallel_size": job.mp,
            "expert_tensor_parallel_size": job.mp,
            "pipeline_model_parallel_size": job.pp,
            "expert_model_parallel_size": job.ep,
            "transformer_impl": "local",
            "ckpt_format": "torch_dist",
        }
        return Namespace(**arguments | self.args)

    def save(self, root, job):
        def save_rank(_):
            rank, stage, expert_rank = start_rank(job)
            model = self.build(job)
            for name, parameter in model.named_parameters():
                parameter.data = noise(f"{name} {rank} {stage} {expert_rank}", *parameter.shape)
            sharded = model.sharded_state_dict(metadata=dict(self.metadata))
            rng = ShardedObject("rng_state", [{"seed": rank}], (job.pp, job.mp), (stage, rank), replica_id=expert_rank)
            state = {"args": self.arguments(job), "checkpoint_version": 3.0, "iteration": 100}
            state |= {"model": sharded, "rng_state": rng}
            if self.optimizer:
                weight = sharded["decoder.final_layernorm.weight"]
                moment = make_sharded_optimizer_tensor(weight, weight.data * 2, "optimizer.state.exp_avg")
                state["optimizer"] = {"state": {0: {"exp_avg": moment}}, "param_groups": [{"lr": 0.1}]}
            dist_checkpointing.save(state, str(root / TAG))

        (root / TAG).mkdir(parents=True)
        run_ranks(job.mp * job.pp * job.ep, save_rank)
        (root / "latest_checkpointed_iteration.txt").write_text("100")
        return root

    def judge(self, source, view, job):
        """Every rank loads the view strictly, and then holds what Megatron's own resharding gives it."""

        def judge_rank(_):
            place = start_rank(job)
            ours, theirs = self.build(job), self.build(job)
            state = load(shard_path(view, job, *place))
            ours.load_state_dict(state["model"], strict=True)
            wanted = {"model": theirs.sharded_state_dict(metadata=dict(self.metadata))}
            theirs.load_state_dict(dist_checkpointing.load(wanted, str(source / TAG))["model"])
            assert_same(ours.state_dict(), theirs.state_dict())
            assert state["model"].keys() == theirs.state_dict().keys()
            assert vars(state["args"]) == vars(self.arguments(job)) | {"ckpt_format": "torch"}

        assert sorted(path.name for path in (view / TAG).iterdir()) == sorted(job.folder(*at) for at in job.places())
        run_ranks(job.mp * job.pp * job.ep, judge_rank)


DENSE = Run()


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return DENSE.save(tmp_path_factory.mktemp("dense"), Job(mp=2, pp=2))


@pytest.mark.parametrize("job", [Job(), Job(mp=4), Job(pp=4)], ids=str)
def test_stacked_layers_at_other_sizes(ckptfs, dense, job):
    DENSE.judge(dense, ckptfs.mount(dense, **job.options()).path, job)


@pytest.mark.parametrize(
    ("run", "saved", "job"),
    [
        (Run(gated=True, tied=False), Job(mp=2), Job(mp=4)),
        (Run(gated=True, metadata={"non_homogeneous_layers": True}), Job(pp=2), Job(mp=2)),
        (Run(gated=True, experts=4), Job(ep=2), Job(mp=2, ep=2)),
        (Run(gated=True, experts=4, metadata={"singleton_local_shards": True}), Job(mp=2), Job(ep=2)),
    ],
    ids=["gated", "unlike layers", "experts", "singleton shards"],
)
def test_other_models(ckptfs, tmp_path, run, saved, job):
    source = run.save(tmp_path / "src", saved)
    run.judge(source, ckptfs.mount(source, **job.options()).path, job)


def test_each_rank_keeps_its_random_state(ckptfs, dense):
    mount = ckptfs.mount(dense, mp=2)
    assert [load(shard_path(mount.path, Job(mp=2), rank))["rng_state"] for rank in (0, 1)] == [
        [{"seed": 0}],
        [{"seed": 1}],
    ]


def test_transformer_engine_names(ckptfs, tmp_path, dense):
    local, te = (load(shard_path(ckptfs.mount(dense, dialect=name).path, Job()))["model"] for name in ("local", "te"))
    for old, new in get_gpt_layer_local_spec().submodules.sharded_state_dict_keys_map.items():
        local = {name.replace(old, new): value for name, value in local.items()}
    assert "decoder.layers.0.mlp.linear_fc1.layer_norm_bias" in te
    assert_same(te, local, ordered=False)
    assert (
        load(shard_path(ckptfs.mount(dense, dialect="te").path, Job()))["args"].transformer_impl == "transformer_engine"
    )
    ckptfs.refuses(dense, "dialect=llama2", "te local", dialect="llama2")

    run = Run(experts=4, args={"transformer_impl": "transformer_engine", "moe_grouped_gemm": True})
    source = run.save(tmp_path / "src", Job())
    apart = load(shard_path(ckptfs.mount(source, dialect="local").path, Job()))["model"]
    grouped = load(shard_path(ckptfs.mount(source, ep=2).path, Job(ep=2), expert_rank=1))["model"]
    layer = "decoder.layers.3."
    assert_same(
        grouped[f"{layer}mlp.experts.linear_fc2.weight1"],
        apart[f"{layer}mlp.experts.local_experts.3.linear_fc2.weight"],
    )
    assert {f"{layer}pre_mlp_layernorm.weight", f"{layer}mlp.experts.linear_fc1._extra_state"} <= grouped.keys()
    run.args["fp8"] = "hybrid"
    ckptfs.refuses(run.save(tmp_path / "fp8", Job()), "FP8 scales", "dialect=local", mp=1)


def test_a_rules_file_changes_the_names(ckptfs, tmp_path, dense):
    def rules(**section):
        (tmp_path / "rules.json").write_text(json.dumps({"torch_dist": section}))
        return tmp_path / "rules.json"

    def last_shard(**options):
        return load(shard_path(ckptfs.mount(dense, mp=2, pp=2, **options).path, Job(mp=2, pp=2), 1, 1))["model"]

    view = [{"from": "*._extra_state", "to": None}, {"from": "*.linear_fc2.*", "to": "*.down.*"}]
    want = {name.replace("linear_fc2", "down"): value for name, value in last_shard().items() if value is not None}
    assert_same(dict(last_shard(rules=rules(view=view))), want)

    ckptfs.refuses(dense, "would be a second", rules=rules(view=[{"from": "*.bias", "to": "*.weight"}]), mp=1)
    ckptfs.refuses(dense, "rules.json:1", "ends in *", rules=rules(stacks=[{"from": "blocks", "to": "blocks"}]))
    ckptfs.refuses(dense, "leave out family=", family="megatron-legacy")


def test_as_hf_gives_what_the_per_rank_files_give(ckptfs, tmp_path):
    llama = {"position_embedding_type": "rope", "rotary_base": 10000, "normalization": "RMSNorm"}
    source = Run(gated=True, tied=False, args=llama).save(tmp_path / "src", Job(mp=2))
    per_rank = ckptfs.export(source, mp=4, pp=2)
    direct, indirect = (contents(ckptfs.mount(folder / TAG, **{"as": "hf"}).path) for folder in (source, per_rank))
    assert direct == indirect and sorted(direct) == ["config.json", "model.safetensors"]


def test_per_rank_files_need_the_optimizer_dropped(ckptfs, tmp_path):
    source = Run(optimizer=True).save(tmp_path / "src", Job())
    ckptfs.refuses(source, "optimizer=drop", mp=2, format="torch")
    assert ckptfs.run("verify", source).stdout.startswith("ok")
    assert load(shard_path(ckptfs.mount(source, optimizer="drop").path, Job()))["optimizer"] is None
    (source / TAG / "metadata.json").unlink()
    ckptfs.refuses(source, "metadata.json", "finish the download or the save", optimizer="drop")


@needs_root
def test_the_commands_in_the_manual(dense, tmp_path):
    (tmp_path / "checkpoints").symlink_to(dense)
    job = Job(mp=4, pp=2)
    listed = run_in_sandbox("".join(commands_for("formats.md", __file__)), tmp_path)
    assert listed.split() == sorted(job.folder(*place) for place in job.places())


def test_inspect_and_verify(ckptfs, dense):
    assert "family      megatron" in ckptfs.run("inspect", dense).stdout
    ckptfs.run("verify", dense)
    ckptfs.run("verify", dense, ckptfs.export(dense, mp=4, pp=2))
