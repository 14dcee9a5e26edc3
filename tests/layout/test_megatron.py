"""Views of Megatron-LM checkpoints are bit for bit what a job of those sizes would have saved."""

import shutil

import pytest
import torch

from layout.megatron_models import TAG, Job, Megatron, shard_path
from support.models import noise
from support.trees import assert_same, load

NAMES = ["local", "te", "legacy"]
ENDS = {"decoder_first_pipeline_num_layers": 1, "decoder_last_pipeline_num_layers": 3}


def check(ckptfs, tmp_path, model, source, *views, **options):
    root = model.save(tmp_path / "source", source)
    for view in views:
        with ckptfs.mount(root, **view.options(), **options) as mount:
            model.assert_view(mount.path, view)


@pytest.mark.parametrize("names", NAMES)
@pytest.mark.parametrize("tied", [True, False])
def test_up_down_and_to_sizes_that_do_not_divide(ckptfs, tmp_path, names, tied):
    views = Job(), Job(mp=4, pp=2), Job(mp=6, pp=3), Job(mp=2, pp=6), Job(mp=12)
    check(ckptfs, tmp_path, Megatron(names, tied=tied, gated=not tied), Job(mp=4, pp=2), *views)


@pytest.mark.parametrize("names", NAMES)
def test_a_pipeline_gains_the_tied_head(ckptfs, tmp_path, names):
    check(ckptfs, tmp_path, Megatron(names, layers=4), Job(), Job(mp=3, pp=2), Job(pp=2, vpp=2))


@pytest.mark.parametrize("names", NAMES)
def test_grouped_queries(ckptfs, tmp_path, names):
    check(ckptfs, tmp_path, Megatron(names, layers=1, groups=6, gated=True), Job(mp=2), Job(), Job(mp=3), Job(mp=6))


def test_more_ranks_than_query_groups_spread_a_group(ckptfs, tmp_path):
    model = Megatron(layers=1, groups=2)
    root = model.save(tmp_path / "source", Job(mp=2))
    mount = ckptfs.mount(root, mp=4)
    model.assert_view(mount.path, Job(mp=4))
    assert "spreads each of the 2 query groups" in mount.log()
    ckptfs.refuses(root, "mp=3 does not divide the 2 key-value heads", "valid sizes: 1 2 4", mp=3)


@pytest.mark.parametrize("version", [0, 1.0, 2.0, 3.1])
def test_legacy_qkv_follows_the_checkpoint_version(ckptfs, tmp_path, version):
    check(ckptfs, tmp_path, Megatron("legacy", layers=1, version=version), Job(mp=2), Job(), Job(mp=3))


def test_megatron_deepspeed_has_blocks_at_version_3(ckptfs, tmp_path):
    model = Megatron("legacy", layers=1, version=0, args={"ds_sequence_parallel_fpdt": False})
    root = model.save(tmp_path, Job(mp=2), lambda state, _: state.update(checkpoint_version=3.0))
    assert_same(load(shard_path(ckptfs.mount(root, mp=1), Job()))["model"], model.chunk(Job(), 0, 0, 0))


@pytest.mark.parametrize("names", ["local", "legacy"])
def test_virtual_stages(ckptfs, tmp_path, names):
    check(ckptfs, tmp_path, Megatron(names), Job(mp=2, pp=2, vpp=3), Job(), Job(pp=3, vpp=2), Job(mp=3, pp=2))


def test_virtual_stages_stay_unless_there_is_no_pipeline(ckptfs, tmp_path):
    model = Megatron(layers=12)
    mount = ckptfs.mount(model.save(tmp_path / "source", Job(pp=2, vpp=2)))
    model.assert_view(mount / "mp1-pp3", Job(pp=3, vpp=2))
    model.assert_view(mount / "mp1-pp1", Job())


def test_uneven_stages_are_described_as_a_job_would_ask_for_them(ckptfs, tmp_path):
    virtual = {"num_virtual_stages_per_pipeline_rank": 2}
    virtual |= {"decoder_first_pipeline_num_layers": 2, "decoder_last_pipeline_num_layers": 4}
    views = (
        Job(mp=3, pp=3, stages=(0, 1, 3, 6), args=ENDS),
        Job(pp=2, vpp=2, stages=(0, 1, 3, 4, 6), args=virtual),
        Job(pp=4, stages=(0, 0, 1, 6, 6), args={"pipeline_model_parallel_layout": "E|t|ttttt|L"}),
    )
    check(ckptfs, tmp_path, Megatron(), Job(mp=2, pp=2), *views)


def test_an_uneven_source_keeps_its_split_until_pp_changes(ckptfs, tmp_path):
    model = Megatron(layers=5)
    split = {"pp": 3, "stages": (0, 1, 3, 5), "args": {"account_for_embedding_in_pipeline_split": True}}
    mount = ckptfs.mount(model.save(tmp_path / "source", Job(mp=2, **split)))
    model.assert_view(mount / "mp3", Job(mp=3, **split))
    model.assert_view(mount / "mp1-pp5", Job(pp=5))


def test_a_legacy_source_keeps_its_standalone_embedding_stage(ckptfs, tmp_path):
    model = Megatron("legacy", layers=2)
    split = {"pp": 3, "stages": (0, 0, 1, 2), "args": {"transformer_pipeline_model_parallel_size": 2}}
    mount = ckptfs.mount(model.save(tmp_path / "source", Job(mp=2, **split)), mp=3)
    view = Job(mp=3, **split)
    assert_same(load(shard_path(mount, view, 2, 2)), model.state(view, 2, 2, 0))


@pytest.mark.parametrize("names", NAMES)
@pytest.mark.parametrize("source", [Job(ep=2), Job(mp=2, pp=2, ep=2)], ids=str)
def test_experts_are_renumbered(ckptfs, tmp_path, names, source):
    model = Megatron(names, layers=2, experts=6, gated=True)
    check(ckptfs, tmp_path, model, source, Job(), Job(mp=3, ep=3), Job(pp=2, ep=6), Job(pp=2))


def test_int8_has_no_scales_for_experts(ckptfs, tmp_path):
    source = Megatron(layers=1, experts=3).save(tmp_path, Job())
    ckptfs.refuses(source, "has 1, 1, 3 and 3", "quant=row8", quant="int8")
    ckptfs.mount(source, quant="row8")


def test_the_vocabulary_is_padded_from_the_option_where_args_do_not_say(ckptfs, tmp_path):
    model = Megatron(layers=1, args={"vocab_size": None})
    check(ckptfs, tmp_path, model, Job(mp=4), Job(), Job(mp=3), vocab=50)


def test_a_tokenizer_that_is_given_its_size_confirms_it(ckptfs, tmp_path):
    for name in "TikTokenizer", "NullTokenizer":
        check(ckptfs, tmp_path / name, Megatron(layers=1, args={"tokenizer_type": name}), Job(mp=4), Job())


@pytest.mark.parametrize(
    "args",
    [
        {"vocab_size": None},
        {"vocab_size": 40},
        {"tokenizer_type": "NullTokenizer"},
        {"tokenizer_type": "HuggingFaceTokenizer"},  # has a size of its own, whatever vocab_size says
    ],
)
def test_no_row_is_dropped_on_a_doubtful_vocabulary_size(ckptfs, tmp_path, args):
    model = Megatron(layers=1, vocab=52, args=args)
    mount = ckptfs.mount(model.save(tmp_path / "source", Job(mp=4)), mp=1)
    state = load(shard_path(mount, Job()))
    assert len(state["model"]["embedding.word_embeddings.weight"]) == state["args"].padded_vocab_size == 64
    assert "vocab=" in mount.log()


def test_as_does_not_drop_the_token_that_the_null_tokenizer_adds(ckptfs, tmp_path):
    args = {"tokenizer_type": "NullTokenizer", "vocab_size": 49, "norm_epsilon": 1e-5, "bias_gelu_fusion": True}
    root = Megatron(layers=1, args=args).save(tmp_path, Job())
    ckptfs.refuses(root, "does not record vocab", **{"as": "megatron"})
    view = ckptfs.mount(root, vocab=50, **{"as": "megatron"})
    assert load(view / "release/mp_rank_00/model_optim_rng.pt")["args"].vocab_size == 50


def test_private_state_comes_from_the_nearest_source_rank(ckptfs, tmp_path):
    def add_rng(state, place):
        state["rng_state"] = [{"torch_rng_state": torch.tensor(place, dtype=torch.uint8)}]

    view = Job(mp=4, pp=6)
    mount = ckptfs.mount(Megatron().save(tmp_path / "source", Job(mp=2, pp=2), add_rng), **view.options())
    for rank, stage, _ in view.places():
        rng = load(shard_path(mount, view, rank, stage))["rng_state"]
        assert rng[0]["torch_rng_state"].tolist() == [rank // 2, stage // 3, 0]


def test_legacy_bert_heads_go_to_the_last_stage(ckptfs, tmp_path):
    model = Megatron("legacy", layers=2)

    def add_heads(state, job, rank):
        state["model"]["language_model"]["pooler"] = {"dense.weight": noise("pooler", 24, 24)}
        bias = model.table(model.whole, "bias", job.mp, rank)[:, 0].clone()
        state["model"]["lm_head"] = {"bias": bias, "dense.weight": noise("dense", 24, 24)}
        return state

    source, view = Job(mp=2), Job(mp=3, pp=2)
    root = model.save(tmp_path / "source", source, lambda state, place: add_heads(state, source, place[0]))
    mount = ckptfs.mount(root, **view.options())
    assert_same(load(shard_path(mount, view, 2, 0)), model.state(view, 2, 0, 0))
    assert_same(load(shard_path(mount, view, 2, 1)), add_heads(model.state(view, 2, 1, 0), view, 2))


def test_cast(ckptfs, tmp_path):
    model, view = Megatron("te", layers=2), Job(mp=3, pp=2)
    mount = ckptfs.mount(model.save(tmp_path / "source", Job(mp=2)), dtype="fp32", **view.options())
    want = model.chunk(view, 1, 1, 0, whole=lambda *what: model.whole(*what).float())
    assert_same(load(shard_path(mount, view, 1, 1))["model"], want)


def test_row_quantization_follows_the_renumbered_layers(ckptfs, tmp_path):
    model, view = Megatron(layers=2, dtype=torch.float16), Job(mp=3, pp=2)
    mount = ckptfs.mount(model.save(tmp_path / "source", Job(mp=2)), quant="row8", **view.options())
    got, want = load(shard_path(mount, view, 1, 1))["model"], model.chunk(view, 1, 1, 0)
    key = "decoder.layers.0.mlp.linear_fc1.weight"
    assert got[key].dtype == torch.int8
    torch.testing.assert_close(got[key] * got[f"{key}_scale"][:, None], want[key], rtol=0, atol=0.02)


def test_export(ckptfs, tmp_path):
    model, view = Megatron(layers=2, experts=2), Job(mp=3, pp=2, ep=2)
    root = model.save(tmp_path / "source", Job(mp=2, ep=2))
    model.assert_view(ckptfs.export(root, **view.options()), view)


def test_packed_experts_are_refused_even_as_replicas(ckptfs, tmp_path):
    packed = {"decoder.layers.0.mlp.experts.weight1": noise("packed", 24, 96)}
    root = Megatron(layers=1).save(tmp_path / "source", Job(), lambda state, _: state["model"].update(packed))
    ckptfs.refuses(root, "experts are packed", mp=2, unknown="replicate")


def test_a_run_config_that_names_the_old_sizes_is_hidden(ckptfs, tmp_path):
    model = Megatron(layers=1)
    root = model.save(tmp_path / "source", Job())
    (root / TAG / "run_config.yaml").write_text("tensor_model_parallel_size: 1\n")
    model.assert_view(ckptfs.mount(root, mp=2).path, Job(mp=2))


def test_a_rules_file_places_further_tensors(ckptfs, tmp_path):
    def add_head(state, place):
        state["model"]["value_head.weight"] = noise("value head", 1, 24)

    root = Megatron(layers=2).save(tmp_path / "source", Job(), add_head)
    ckptfs.refuses(root, "which pipeline stage holds value_head.weight", "last_stage", pp=2, unknown="replicate")
    rules = tmp_path / "rules.json"
    rules.write_text('{"last_stage": "value_head.*", "tensors": [{"match": "value_head.*", "copies": "equal"}]}')
    mount = ckptfs.mount(root, pp=2, rules=rules)
    first, last = (load(shard_path(mount, Job(pp=2), 0, stage))["model"] for stage in range(2))
    assert "value_head.weight" not in first
    assert_same(last["value_head.weight"], noise("value head", 1, 24))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Megatron(), {"mp": 5}, "12 attention heads of iter_0000100/; valid sizes: 1 2 3 4 6 12"),
        (Megatron("legacy", groups=2), {"mp": 4}, "2 key-value heads of iter_0000100/; valid sizes: 1 2"),
        (Megatron(), {"pp": 4}, "no stages= says how to split them; valid sizes: 1 2 3 6"),
        (Megatron(), {"vpp": 2}, "vpp=2 needs a pipeline"),
        (Megatron(), {"stages": "0:2:5"}, "has 6 layers"),
        (Megatron("legacy"), {"stages": "0:2:6"}, "cannot load the unequal stages 0:2:6"),
        (Megatron(), {"ep": 2}, "has no experts"),
        (Megatron(layers=1, experts=6), {"ep": 4}, "6 experts of iter_0000100/; valid sizes: 1 2 3 6"),
        (Megatron("te", layers=1, experts=2, args={"fp8": "hybrid"}), {"ep": 2}, "FP8 scales"),
        (Megatron(layers=1, experts=2, args={"moe_mlp_glu_interleave_size": 8}), {"mp": 2}, "interleaved gate rows"),
        (Megatron(args={"num_layers": 8}), {"mp": 2}, "saved with 8 layers, but its shards hold 6"),
        (Megatron(layers=1, experts=2, args={"num_experts": 4}), {"mp": 2}, "saved with 4 experts"),
    ],
)
def test_refusals(ckptfs, tmp_path, model, options, message):
    ckptfs.refuses(model.save(tmp_path / "source", Job()), message, **options)


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("mp_rank_01_001", "mp_rank_01_001 is missing"),
        ("mp_rank_01_*", "saved at a tensor-parallel size of 2, but there are folders for 1"),
        ("mp_rank_*_002", "saved with 3 pipeline stages, but there are folders for 2"),
    ],
)
def test_missing_folders_are_refused(ckptfs, tmp_path, lost, message):
    root = Megatron(layers=3).save(tmp_path / "source", Job(mp=2, pp=3))
    for folder in (root / TAG).glob(lost):
        shutil.rmtree(folder)
    ckptfs.refuses(root, message, mp=1)


def test_experts_cut_unlike_the_rest_are_refused(ckptfs, tmp_path):
    model = Megatron(layers=1, experts=2, args={"expert_tensor_parallel_size": 1})
    ckptfs.refuses(model.save(tmp_path / "whole", Job(mp=2)), "experts were cut in 1 and the rest in 2", mp=1)
    root = model.save(tmp_path / "sparse", Job(mp=2, ep=2))
    for folder in ("mp_rank_00_001", "mp_rank_01_000"):
        shutil.rmtree(root / TAG / folder)
    ckptfs.refuses(root, "mp_rank_01_000 is missing", "--expert-tensor-parallel-size", mp=1)


def test_an_untied_model_with_no_head_gains_none(ckptfs, tmp_path):
    root = Megatron(tied=False).save(
        tmp_path / "source", Job(), lambda state, _: state["model"].pop("output_layer.weight")
    )
    assert "output_layer.weight" not in load(shard_path(ckptfs.mount(root, pp=2), Job(pp=2), 0, 1))["model"]


def test_a_stage_of_another_save_is_refused(ckptfs, tmp_path):
    root = Megatron().save(tmp_path / "source", Job(pp=2), lambda state, place: state.update(iteration=place[1]))
    ckptfs.refuses(root, "iteration is 0 in", "do not belong together", mp=1)


@pytest.mark.parametrize(
    ("job", "key"),
    [(Job(pp=2), "output_layer.weight"), (Job(ep=2), "decoder.layers.1.mlp.router.weight")],
    ids=["tied head", "expert ranks"],
)
def test_copies_that_differ_are_refused_until_one_is_chosen(ckptfs, tmp_path, job, key):
    def drift(state, place):
        if any(place):
            state["model"][key] += 1

    model = Megatron(layers=2, experts=2)
    root = model.save(tmp_path / "source", job, drift)
    ckptfs.refuses(root, key, "replicas=first", mp=1)
    model.assert_view(ckptfs.mount(root, replicas="first", **Job().options()).path, Job())


def test_tensors_outside_the_model_must_be_the_same_on_all_stages(ckptfs, tmp_path):
    model = Megatron(layers=2)
    root = model.save(tmp_path / "own", Job(pp=2), lambda state, place: state.update(ema=noise(str(place), 4)))
    ckptfs.refuses(root, "outside the model", "replicas=first", pp=1)
    root = model.save(tmp_path / "same", Job(pp=2), lambda state, place: state.update(ema=noise("ema", 4)))
    assert_same(load(shard_path(ckptfs.mount(root, pp=1), Job()))["ema"], noise("ema", 4))
