"""ZeRO files in the spellings of older versions, and damaged ones. test_resume.py has today's."""

import pytest
import torch

from optimizer.made_up import Training, assert_files, save
from support.models import Gpt, shard_name
from support.mounts import contents, listing
from support.trees import assert_same, load

TRAINING = Training()
LAST = "zero_pp_rank_2_mp_rank_01_optim_states.pt"

SPELLINGS = [
    {},
    {"shapes": "dict"},
    {"shapes": "beside the state", "elastic": True},
    {"shapes": "nowhere", "elastic": True, "suffix": "optim_states.pt"},
    {"stage": 3},
    {"stage": 3, "shapes": "beside the state"},
]


@pytest.mark.parametrize("spelling", SPELLINGS, ids=str)
@pytest.mark.parametrize(("saved", "view"), [((4, 5), (6, 7)), ((1, 1), (2, 5)), ((3, 7), (1, 1))])
def test_a_view_is_spelled_like_its_source(ckptfs, tmp_path, spelling, saved, view):
    source = save(tmp_path, TRAINING.zero_files(*saved, **spelling))
    mount = ckptfs.mount(source, mp=view[0], dp=view[1], **TRAINING.options)
    assert_files(mount, TRAINING.zero_files(*view, **spelling))


def test_ranks_past_the_end_of_a_group_hold_padding(ckptfs, tmp_path):
    training = Training(Gpt(layers=1, hidden=4, heads=2, vocab=8, vocab_multiple=4))
    source = save(tmp_path, training.zero_files(2, 20))
    assert_files(ckptfs.mount(source, mp=1, dp=29, **training.options), training.zero_files(1, 29))


def test_unchanged_sizes_give_the_source_files(ckptfs, tmp_path):
    source = save(tmp_path, TRAINING.zero_files(2, 3))
    assert contents(ckptfs.mount(source, mp=2, **TRAINING.options))[LAST] == (source / LAST).read_bytes()


def test_listing_reads_no_state(ckptfs, tmp_path):
    training = Training(Gpt(hidden=384, vocab_multiple=4))
    source = save(tmp_path, training.zero_files(2, 2, stage=3))
    mount = ckptfs.mount(source, mp=3, dp=3, **training.options)
    size = sum((mount / name).stat().st_size for name in listing(mount))
    assert mount.stats()["source_bytes_read"] < size / 20


def test_zero3_ties_shared_parameters(ckptfs, tmp_path):
    training = Training(Gpt(head="tied", vocab_multiple=4))
    files = training.zero_files(2, 3, stage=3)
    ckptfs.refuses(save(tmp_path, files), "final_linear.weight", "empty", mp=1, **training.options)
    files[f"zero_pp_rank_0_{shard_name(0)}"]["shared_params"] = {"final_linear.weight": "word_embeddings.weight"}
    mount = ckptfs.mount(save(tmp_path, files), mp=3, optimizer="drop", **training.options)
    weights = load(mount / shard_name(1))["module"]
    assert_same(weights["final_linear.weight"], training.tensor("master", "word_embeddings.weight", 3, 1).half())


def test_rng_state_comes_from_where_the_data_starts(ckptfs, tmp_path):
    files = TRAINING.zero_files(2, 2, stage=3)
    for place in range(2):
        for rank in range(2):
            name = f"zero_pp_rank_{place}_{shard_name(rank)}"
            files[name] = files[name] | {"rng_state": torch.tensor([place, rank])}
    mount = ckptfs.mount(save(tmp_path, files), mp=3, dp=4, **TRAINING.options)
    for place, from_place in enumerate([0, 0, 1, 1]):
        for rank, from_rank in enumerate([0, 0, 1]):
            state = load(mount / f"zero_pp_rank_{place}_{shard_name(rank)}")
            assert state["rng_state"].tolist() == [from_place, from_rank]


BUFFER = "transformer.rotary_emb.inv_freq"


def zero3_with(folder, edit):
    """Saves at mp=2 and dp=3, once `edit(state, dp_rank)` has changed each model file."""
    files = TRAINING.zero_files(2, 3, stage=3)
    for place in range(3):
        for rank in range(2):
            name = f"zero_pp_rank_{place}_{shard_name(rank)}"
            files[name] = files[name] | {"module": files[name]["module"].copy()}
            edit(files[name], place)
    return save(folder, files)


@pytest.mark.parametrize(("key", "holder"), [(BUFFER, lambda state: state["module"]), ("ema", lambda state: state)])
def test_zero3_checks_what_every_data_parallel_rank_holds(ckptfs, tmp_path, key, holder):
    def add(state, place):
        holder(state)[key] = torch.full([4], [1.0, 1.0, 4.0][place])

    source = zero3_with(tmp_path, add)
    ckptfs.refuses(source, "ranks 0 and 2", "replicas=first", mp=1, optimizer="drop", **TRAINING.options)
    for replicas, value in ("first", 1.0), ("mean", 2.0):
        mount = ckptfs.mount(source, mp=3, dp=4, replicas=replicas, **TRAINING.options)
        for place in 0, 3:
            assert holder(load(mount / f"zero_pp_rank_{place}_{shard_name(2)}"))[key].tolist() == [value] * 4


def test_zero3_ranks_keep_what_is_theirs(ckptfs, tmp_path):
    def add(state, place):
        state["module"]["transformer._extra_state"] = torch.tensor([place])
        state.update({} if place else {"best_loss": torch.tensor(0.5)})

    mount = ckptfs.mount(zero3_with(tmp_path, add), mp=1, **TRAINING.options)
    for place in range(3):
        state = load(mount / f"zero_pp_rank_{place}_{shard_name(0)}")
        assert state["module"]["transformer._extra_state"].tolist() == [place]
        assert ("best_loss" in state) == (place == 0)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda state: state.update(global_steps=-1), "global_steps is"),
        (lambda state: state["module"].update({BUFFER: torch.ones(4)}), "hold different tensors"),
        (lambda state: state.update(ema=torch.ones(4)), "outside the model"),
    ],
)
def test_zero3_checks_a_later_rank_s_file_before_it_builds_on_it(ckptfs, tmp_path, edit, words):
    source = zero3_with(tmp_path, lambda state, place: place == 2 and edit(state))
    mount = ckptfs.mount(source, mp=1, **TRAINING.options)
    load(mount / f"zero_pp_rank_1_{shard_name(0)}")
    with pytest.raises(OSError, match="Input/output"):
        load(mount / f"zero_pp_rank_2_{shard_name(0)}")
    assert words in mount.errors()


def test_dtype_needs_the_state_dropped(ckptfs, tmp_path):
    ckptfs.refuses(save(tmp_path, TRAINING.zero_files(2, 3)), "optimizer=drop", dtype="bf16", **TRAINING.options)


def remove(*patterns):
    return lambda folder: [path.unlink() for pattern in patterns for path in folder.glob(pattern)]


def change(edit):
    def damage(folder):
        saved = load(folder / LAST)
        edit(saved["optimizer_state_dict"])
        torch.save(saved, folder / LAST)

    return damage


def shorten(saved):
    masters = saved["single_partition_of_fp32_groups"]
    masters[0] = masters[0][:-40]


def step_on(saved):
    saved["base_optimizer_state"]["state"][1]["step"] += 1


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (remove(LAST), [LAST, "missing"]),
        (remove("zero_pp_rank_2_*"), ["3 data-parallel ranks"]),
        (lambda folder: (folder / LAST).write_bytes((folder / LAST).read_bytes()[:999]), [LAST]),
        (lambda folder: (folder / LAST).rename(folder / f"bf16_{LAST}"), ["bf16_"]),
        (change(shorten), [LAST, "does not fit"]),
        (change(step_on), [LAST, "different steps"]),
        (change(lambda saved: saved.pop("base_optimizer_state")), [LAST, "form"]),
    ],
)
def test_damage_is_refused_unless_the_state_is_dropped(ckptfs, tmp_path, damage, words):
    source = save(tmp_path, TRAINING.zero_files(2, 3))
    damage(source)
    ckptfs.refuses(source, *words, mp=4, **TRAINING.options)
    mount = ckptfs.mount(source, mp=4, optimizer="drop", **TRAINING.options)
    assert listing(mount) == [shard_name(rank) for rank in range(4)]
    assert_same(load(mount / shard_name(3))["module"], TRAINING.model.shard(4, 3))


@pytest.mark.parametrize("missing", [LAST, "*optim_states.pt", "zero_pp_rank_2_*", "zero_pp_rank_*_mp_rank_01_*"])
def test_zero3_needs_all_its_files_even_for_the_weights(ckptfs, tmp_path, missing):
    source = save(tmp_path, TRAINING.zero_files(2, 3, stage=3))
    remove(missing)(source)
    assert "optimizer=drop" not in ckptfs.refuses(source, "restore", mp=1, optimizer="drop", **TRAINING.options)


def test_a_save_in_progress_works_once_complete(ckptfs, tmp_path):
    files = TRAINING.zero_files(2, 3)
    models = {shard_name(r): files[shard_name(r)] | {"ds_config": {"zero_optimization": {"stage": 2}}} for r in (0, 1)}
    save(tmp_path / "step1", files)
    mount = ckptfs.mount(tmp_path, mp=1, dp=2, **TRAINING.options)
    save(tmp_path / "step2", models)
    with pytest.raises(OSError, match="Input/output"):
        load(mount / "step2" / shard_name(0))
    assert "finish the save" in mount.errors()
    save(tmp_path / "step2", {name: state for name, state in files.items() if name not in models})
    name = "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    assert_same(load(mount / "step2" / name), TRAINING.zero_files(1, 2)[name])
