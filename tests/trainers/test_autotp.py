"""Checkpoints of DeepSpeed's AutoTP, whose files state how they are cut."""

import json
import shutil

import pytest
import torch

from jobs import trainer_job
from support.finetune import assert_holds, assert_same_losses, published, train, trained
from support.trees import assert_same, load

AS_HF = {"as": "hf", "strict": "on"}
INFO = "universal_checkpoint_info"
FIRST = "global_step3/mp_rank_00_model_states.pt"


class Run:
    def __init__(self, folder, base, **options):
        self.base = base
        self.options = options | {"model": base}
        self.weights = trained(trainer_job, 2, folder, tp=2, **self.options)
        self.checkpoint = folder / "run/checkpoint-3"

    def resume(self, view, ranks, tp, **options):
        return train(trainer_job, ranks, tp=tp, load=view, **self.options | options)

    def edited(self, folder, edit):
        copy = shutil.copytree(self.checkpoint, folder / "edited")
        for path in copy.glob("*/mp_rank_*"):
            state = load(path)
            edit(state)
            torch.save(state, path)
        return copy


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("autotp")
    base = published(folder / "base", "qwen3", tie_word_embeddings=False, num_key_value_heads=4, attention_bias=True)
    return Run(folder, base, zero=1)


@pytest.fixture(scope="module")
def continued(run):
    return run.resume(run.checkpoint, 2, 2)


def test_it_opens_in_transformers(ckptfs, run):
    assert_holds(ckptfs.mount(run.checkpoint, **AS_HF), run.base, run.weights)
    ckptfs.run("verify", run.checkpoint, ckptfs.export(run.checkpoint, mp=3, dp=2))


@pytest.mark.parametrize(("mp", "dp"), [(1, 2), (3, 1)])
def test_it_resumes_at_other_sizes(ckptfs, run, continued, mp, dp):
    """Three ranks get 2, 1 and 1 heads, and 23, 22 and 22 rows of the vocabulary."""
    view = ckptfs.mount(run.checkpoint, mp=mp, dp=dp, strict="on")
    assert_same_losses(run.resume(view, mp * dp, mp), continued)
    assert_holds(ckptfs.mount(ckptfs.export(run.checkpoint, mp=mp), **AS_HF), run.base, run.weights)


def test_replicas_settles_drift_at_the_sources_own_size(ckptfs, run, tmp_path):
    name = "model.norm.weight"
    values = iter([1.0, 3.0])
    source = run.edited(tmp_path, lambda state: state["module"][name].fill_(next(values)))
    first = load(source / FIRST)["module"][name][0].item()
    for replicas, want in ("first", first), ("mean", 2.0):
        view = ckptfs.mount(source, mp=2, replicas=replicas, optimizer="drop")
        assert [load(path)["module"][name][0].item() for path in view.path.glob("*/mp_rank_*")] == [want, want]


def test_fused_tensors_are_cut_section_by_section(ckptfs, tmp_path):
    """The head is tied, and rows go in fours."""
    specs = [
        {"patterns": [r".*\.(gate|up)_proj\.weight$"], "partition_type": "column", "shape": [[20, 32], -1]},
        {"patterns": [r".*\.down_proj\.weight$"], "partition_type": "row", "shape": [-1, [20, 32]]},
    ]
    autotp = {"partition_config": {"use_default_specs": False, "layer_specs": specs}, "tp": {"tp_grain_size": 4}}
    run = Run(tmp_path, published(tmp_path / "base", "qwen3"), zero=0, autotp=autotp)
    assert_holds(ckptfs.mount(run.checkpoint, **AS_HF), run.base, run.weights)
    view = ckptfs.mount(run.checkpoint, mp=3, strict="on")
    assert_same_losses(run.resume(view, 3, 3, save=tmp_path / "next"), run.resume(run.checkpoint, 2, 2))
    assert_same(load(view / FIRST)[INFO], load(tmp_path / "next/checkpoint-6" / FIRST.replace("3", "6"))[INFO])


def test_the_number_of_heads_must_be_known_and_fit(ckptfs, run, tmp_path):
    bare = shutil.copytree(run.checkpoint, tmp_path / "bare", ignore=shutil.ignore_patterns("config.json"))
    ckptfs.refuses(bare, "kv_heads=", "config=", mp=4)
    ckptfs.refuses(bare, "is not cut as AutoTP cuts it", mp=4, kv_heads=1)
    ckptfs.refuses(run.checkpoint, "mp=5", "too few heads", mp=5)
    expected = load(ckptfs.mount(run.checkpoint, mp=3) / FIRST)["module"]
    for option in {"kv_heads": 4}, {"config": run.base}:
        assert_same(load(ckptfs.mount(bare, mp=3, strict="on", **option) / FIRST)["module"], expected)


def test_an_encoder_decoder_is_cut_between_its_encoders_heads(ckptfs, run, tmp_path):
    """Whisper's configuration class gives DeepSpeed that number as num_key_value_heads."""
    (tmp_path / "config.json").write_text('{"model_type": "whisper", "encoder_attention_heads": 4}')
    view = ckptfs.mount(run.checkpoint, mp=3, config=tmp_path, strict="on")
    assert_same(load(view / FIRST)["module"], load(ckptfs.mount(run.checkpoint, mp=3) / FIRST)["module"])


def test_files_that_state_nothing_need_rules_only_to_be_cut(ckptfs, run, tmp_path):
    source = run.edited(tmp_path, lambda state: state.pop(INFO))
    ckptfs.refuses(source, "rules=FILE", **AS_HF)
    ckptfs.mount(source, dp=2, strict="on")


def test_a_cut_that_autotp_cannot_describe_is_left_to_the_users_rules(ckptfs, run, tmp_path):
    name = "model.layers.1.mlp.up_proj.weight"
    unsupported = {"autotp_unsupported_parameter_patterns": {"^" + name.replace(".", r"\.") + "$": "interleaved"}}
    source = run.edited(tmp_path, lambda state: state[INFO].update(unsupported))
    ckptfs.refuses(source, name, "rules=FILE", **AS_HF)
    rules = tmp_path / "rules.json"
    rules.write_text(json.dumps({"tensors": [{"match": name, "axis": 0}]}))
    assert_holds(ckptfs.mount(source, rules=rules, **AS_HF), run.base, run.weights)
