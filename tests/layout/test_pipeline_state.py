"""Optimizer state at other pipeline stages, judged by DeepSpeed's own jobs and partitioning."""

import json
import shutil

import pytest
import torch
from deepspeed.pipe import PipelineModule
from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from deepspeed.runtime.utils import partition_balanced

from jobs import job, pipe_job
from jobs.launch import JOB_OPTIONS, distance, launch
from layout.pipeline_models import VOCAB, Pipe, layer_name
from support.models import noise, shard_name
from support.ranks import run_ranks
from support.trees import assert_same, load

# Without ZeRO, the norm that DeepSpeed clips by depends on the stages.
MODES = {"zero": {"zero": 1}, "plain": {"config": {"gradient_clipping": 0.0}}}


def run(tp, pp, dp, mode, **options):
    return launch(tp * pp * dp, pipe_job.train, tp=tp, pp=pp, **MODES[mode], **options)


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    """By mode: a save at mp=2, pp=2 after three steps, and the next three losses."""
    folders = {mode: tmp_path_factory.mktemp(mode) for mode in MODES}
    return {mode: (at, run(2, 2, 1, mode, steps=6, save=at, save_after=3)[3:]) for mode, at in folders.items()}


@pytest.mark.parametrize(
    ("mode", "tp", "pp", "dp"), [("zero", 1, 1, 2), ("zero", 1, 3, 1), ("plain", 1, 1, 1), ("plain", 1, 3, 1)]
)
def test_the_job_resumes_with_the_same_loss(ckptfs, saves, mode, tp, pp, dp):
    source, curve = saves[mode]
    mount = ckptfs.mount(source, mp=tp, pp=pp, dp=dp, **JOB_OPTIONS)
    assert distance(run(tp, pp, dp, mode, steps=3, load=mount), curve) < 1e-5


@pytest.mark.parametrize("mode", MODES)
def test_one_stage_can_be_divided_again(ckptfs, saves, mode):
    """With one stage and no ZeRO, only the lack of a file tells that the head is tied."""
    source = saves[mode][0]
    merged = ckptfs.export(source, mp=1, pp=1, **JOB_OPTIONS)
    direct = ckptfs.mount(source, mp=1, stages="0:1:3:6", **JOB_OPTIONS) / "global_step3"
    again = ckptfs.mount(merged, stages="0:1:3:6", **JOB_OPTIONS) / "global_step3"
    assert sorted(path.name for path in again.iterdir()) == sorted(path.name for path in direct.iterdir())
    for path in direct.iterdir():
        assert_same(load(again / path.name), load(path), path.name)


def test_a_job_s_missing_layer_is_noticed(ckptfs, saves, tmp_path):
    for mode, words in [("zero", "no layer file holds"), ("plain", "fits no run of layers")]:
        source = shutil.copytree(saves[mode][0], tmp_path / mode)
        for path in source.glob("*/layer_02-*"):
            path.unlink()
        ckptfs.refuses(source, words, pp=1, **JOB_OPTIONS)
    ckptfs.refuses(tmp_path / "zero", "no layer file holds", pp=1, optimizer="drop", **JOB_OPTIONS)


def blank_module(state):
    """A module that a strict load of exactly these names and shapes fills."""
    root = torch.nn.Module()
    for name, tensor in state.items():
        *path, leaf = name.split(".")
        module = root
        for step in path:
            if not hasattr(module, step):
                module.add_module(step, torch.nn.Module())
            module = getattr(module, step)
        module.register_buffer(leaf, torch.zeros_like(tensor))
    return root


def test_pipeline_module_loads_every_family(ckptfs, tmp_path):
    models = [Pipe("bloom"), Pipe("megatron-deepspeed", tied=False), Pipe("gpt-neox", summed=True)]
    views = [ckptfs.mount(model.save(tmp_path / model.kind, 3, 1), mp=2, pp=2, vocab=VOCAB) for model in models]

    def load_all(rank):
        job.start_distributed()
        for model, view in zip(models, views, strict=True):
            wanted = {position: model.layer(position, 2, rank % 2) for position in model.shapes()}
            layers = [blank_module(wanted[at]) if at in wanted else abs for at in range(model.norm + 2)]
            topology = PipeModelDataParallelTopology(num_pp=2, num_mp=2, num_dp=1)
            module = PipelineModule(layers, topology=topology, partition_method="uniform")
            module.load_state_dir(str(view / "."), TorchCheckpointEngine(), strict=True)
            held = {int(name): child for name, child in module.named_children() if name.isdigit()}
            assert held
            for position, child in held.items():
                assert_same(child.state_dict(), wanted[position], ordered=False)

    run_ranks(4, load_all)


class Trained:
    """A model of pipeline_models with the Adam state of its family's job, cut from whole moments."""

    def __init__(self, model, zero=False, embeddings_count=False, is_old=False):
        self.is_old = is_old  # param_shapes is one dict, in the ZeRO files
        self.model, self.zero, self.embeddings_count = model, zero, embeddings_count
        self.shapes = model.shapes()
        self.embedding, self.head = min(self.shapes), model.norm + 1

    def bounds(self, pp):
        weights = [0] * (self.head + (1 if self.model.is_neox else 2))
        for position in range(self.model.first_block, self.model.first_block + self.model.blocks):
            weights[position] = 1
        weights[self.embedding] = weights[self.head] = int(self.embeddings_count)
        return [int(bound) for bound in partition_balanced(weights, pp)]

    def held(self, positions):
        """(name in the stage, position, key), in the order of parameters()."""
        tied = self.model.tied and (self.embedding in positions or self.head in positions)
        layers = [("tied_modules.embed", self.embedding)] if tied else []
        layers += [(at, at) for at in positions if at in self.shapes and not (tied and at == self.embedding)]
        return [(f"{prefix}.{key}", at, key) for prefix, at in layers for key in self.shapes[at]]

    def groups(self, positions):
        trained = [entry for entry in self.held(positions) if "inv_freq" not in entry[0]]
        decayed = [entry for entry in trained if len(self.shapes[entry[1]][entry[2]]) == 2]
        half = len(decayed) // 2
        first = [decayed[:half], decayed[half:]] if self.model.kind == "bloom" else [decayed]
        groups = [*((0.1, group) for group in first), (0.0, [entry for entry in trained if entry not in decayed])]
        return [(decay, group) for decay, group in groups if group]

    def values(self, kind, position, key, mp, rank, stale):
        whole = noise(f"{kind} {position} {key}", *self.shapes[position][key])
        value = self.model.cut(key, whole, mp, rank)
        is_zero = (stale and position == self.embedding) or (kind == "master" and rank and self.model.is_summed(key))
        return torch.zeros_like(value) if is_zero else value

    def files(self, mp, bounds, stale=False):
        pp, files = len(bounds) - 1, {}
        for stage in range(pp):
            positions = range(bounds[stage], bounds[stage + 1])
            for rank in range(mp):
                state = self.model.engine_state(mp, pp)
                if self.embeddings_count:
                    state["args"].pp_partition_method = "type:transformer|embedding"
                state["buffer_names"] = [name for name, _, _ in self.held(positions) if "inv_freq" in name]
                files |= self.rank_files(state, self.groups(positions), stage * mp + rank, mp, stale and stage > 0)
        return files

    def rank_files(self, state, groups, number, mp, stale):
        def flat(kind, group):
            return torch.cat([self.values(kind, at, key, mp, number % mp, stale).flatten() for _, at, key in group])

        adam = {
            "state": {
                i: {"step": 7, "exp_avg": flat("m", group), "exp_avg_sq": flat("v", group)}
                for i, (_, group) in enumerate(groups)
            },
            "param_groups": [{"weight_decay": decay, "params": [i]} for i, (decay, _) in enumerate(groups)],
        }
        masters = [flat("master", group) for _, group in groups]
        if not self.zero:
            return {
                shard_name(number): state | {"optimizer": {"optimizer_state_dict": adam, "fp32_groups_flat": masters}}
            }
        shapes = [
            {name: self.values("m", at, key, mp, 0, False).shape for name, at, key in group} for _, group in groups
        ]
        zero = {"base_optimizer_state": adam, "single_partition_of_fp32_groups": masters, "zero_stage": 1}
        zero_name = f"zero_pp_rank_0_mp_rank_{number:02d}_optim_states.pt"
        if self.is_old:
            merged = {name: shape for group in shapes for name, shape in group.items()}
            return {shard_name(number): state, zero_name: {"optimizer_state_dict": zero, "param_shapes": merged}}
        return {shard_name(number): state | {"param_shapes": shapes}, zero_name: {"optimizer_state_dict": zero}}

    def save(self, folder, mp, bounds):
        self.model.save(folder, mp, len(bounds) - 1)
        for name, state in self.files(mp, bounds, stale=True).items():
            torch.save(state, folder / name)
        return folder

    def assert_view(self, folder, mp, bounds):
        files = self.files(mp, bounds)
        assert {path.name for path in folder.glob("*mp_rank*")} == set(files)
        for name, state in files.items():
            assert_same(load(folder / name), state, name, ordered=False)


TRAINED = {
    "bloom-zero": Trained(Pipe("bloom", blocks=7), zero=True, embeddings_count=True),
    "bloom-fused": Trained(Pipe("bloom", blocks=5)),
    "fork-zero": Trained(Pipe("megatron-deepspeed", kv_heads=6, gated=True, tied=False), zero=True),
    "neox-zero": Trained(Pipe("gpt-neox", blocks=5, summed=True), zero=True),
    "neox-old-zero": Trained(Pipe("gpt-neox", summed=True, tied=False), zero=True, is_old=True),
    "neox-fused": Trained(Pipe("gpt-neox", summed=True, tied=False)),
}


@pytest.mark.parametrize("name", TRAINED)
def test_state_equals_that_cut_from_whole_moments(ckptfs, tmp_path, name):
    """The source's later copy of the tied module is zeroed, so a view that uses it is found out."""
    trained = TRAINED[name]
    mount = ckptfs.mount(trained.save(tmp_path / "src", 2, trained.bounds(2)), vocab=VOCAB)
    for mp, pp in [(1, 1), (3, 2), (3, 3), (1, 4)]:
        trained.assert_view(mount / f"mp{mp}-pp{pp}", mp, trained.bounds(pp))
    bounds = [0, trained.model.first_block + 1, *trained.bounds(2)[1:]]
    trained.assert_view(mount / f"mp2-pp3-stages={':'.join(map(str, bounds))}", 2, bounds)


def test_an_unknown_partition_method_needs_stages(ckptfs, tmp_path):
    trained = TRAINED["neox-zero"]
    source = trained.save(tmp_path / "src", 1, trained.bounds(2))
    (source / "configs/more.yml").write_text("pipe-partition-method: parameters\n")
    ckptfs.refuses(source, "stages=", "optimizer=drop", pp=3)
    trained.assert_view(ckptfs.mount(source, stages="0:3:5:10") / ".", 1, [0, 3, 5, 10])
    dropped = ckptfs.mount(source, pp=3, optimizer="drop")
    assert not list((dropped / ".").glob("zero_*"))
    assert_same(load(dropped / layer_name(2, 0)), trained.model.layer(2, 1, 0))


def test_the_partition_method_is_also_read_beside_the_tag(ckptfs, tmp_path):
    trained = TRAINED["neox-zero"]
    tag = trained.save(tmp_path / "run/step1", 1, trained.bounds(2))
    configs = (tag / "configs").rename(tag.parent / "configs")
    (configs / "more.yml").write_text("pipe-partition-method: parameters\n")
    ckptfs.refuses(tag.parent, "stages=", pp=3)


def test_a_head_among_several_positions_without_a_file_must_be_named(ckptfs, tmp_path):
    trained = TRAINED["neox-zero"]
    source = trained.save(tmp_path / "src", 1, trained.bounds(2))
    facts = {"head_position": None, "positions": None}
    (tmp_path / "rules.json").write_text(json.dumps({"facts": facts}))
    ckptfs.refuses(source, "head_position", stages="0:4:8:10", rules=tmp_path / "rules.json")
    trained.assert_view(ckptfs.mount(source, stages="0:3:5:10", rules=tmp_path / "rules.json") / ".", 1, [0, 3, 5, 10])
