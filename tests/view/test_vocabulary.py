"""The vocabulary is padded to suit the parallel size, so the embedding's global shape changes with it."""

import pytest
import torch

from sample.generate import sample_model
from support.models import Gpt, noise, shard_name
from support.trees import assert_same, load

EMBEDDING = "word_embeddings.weight"


def joined_embedding(folder, mp):
    return torch.cat([load(folder / shard_name(rank))["module"][EMBEDDING] for rank in range(mp)])


@pytest.mark.parametrize("head", [None, "tied", "untied"])
@pytest.mark.parametrize(("saved", "mp"), [(1, 4), (4, 1), (4, 6), (3, 2), (12, 1), (1, 12)])
def test_rows_are_added_and_dropped(ckptfs, tmp_path, saved, mp, head):
    model = Gpt(vocab=67, vocab_multiple=8, head=head)
    model.assert_shards(ckptfs.mount(model.save(tmp_path, saved), mp=mp, vocab=67, vocab_multiple=8), mp)


def test_the_sizes_in_args_are_read_and_rewritten(ckptfs, tmp_path):
    mount = ckptfs.mount(sample_model(4).save(tmp_path, 4))
    for mp in (1, 3, 6):
        sample_model(mp).assert_shards(mount / f"mp{mp}", mp)
    assert "vocab=" not in mount.log()


@pytest.mark.parametrize(
    "doubt", [{"vocab_size": 90}, {"padded_vocab_size": None}, {"tokenizer_type": "Llama2Tokenizer"}], ids=str
)
def test_a_doubtful_size_in_args_drops_no_row(ckptfs, tmp_path, doubt):
    model = sample_model(4)
    vars(model.extra["args"]).update(doubt)
    mount = ckptfs.mount(model.save(tmp_path, 4), mp=1)
    assert_same(joined_embedding(mount, 1), joined_embedding(tmp_path, 4))
    assert "vocab=" in mount.log()


def test_the_stored_size_can_settle_the_new_one(ckptfs, tmp_path):
    # 112 rows at mp=2 mean 97 to 112 words, and mp=3 pads all of those to 120.
    saved, wanted = sample_model(2), sample_model(3)
    del saved.extra["args"].vocab_size, wanted.extra["args"].vocab_size
    mount = ckptfs.mount(saved.save(tmp_path, 2), mp=3)
    wanted.assert_shards(mount, 3)
    assert "vocab=" not in mount.log()


def test_stored_padding_is_kept_where_it_fits(ckptfs, tmp_path):
    stored = Gpt(vocab=80)  # 67 words at mp=2, whose 13 rows of padding were trained too
    rows = stored.weights[EMBEDDING]
    mount = ckptfs.mount(stored.save(tmp_path, 2), vocab=67, vocab_multiple=8)
    assert_same(joined_embedding(mount / "mp1", 1), rows[:72])
    assert_same(joined_embedding(mount / "mp4", 4), torch.cat([rows, rows.new_zeros(16, stored.hidden)]))


def test_with_no_true_size_no_row_is_dropped(ckptfs, tmp_path):
    model = Gpt(vocab=120)
    model.weights[EMBEDDING][67:] = 0
    mount = ckptfs.mount(model.save(tmp_path, 2), mp=3)
    model.assert_shards(mount, 3)
    assert mount.log().count("vocab=") == 1


def test_rows_that_do_not_divide_need_the_true_size(ckptfs, tmp_path):
    ckptfs.refuses(Gpt(vocab=80).save(tmp_path, 2), EMBEDDING, "vocab=", mp=3)


def test_a_true_size_beyond_the_stored_rows_is_refused(ckptfs, tmp_path):
    ckptfs.refuses(Gpt(vocab=80).save(tmp_path, 2), "vocab=", 81, 80, mp=4, vocab=81, vocab_multiple=8)


def test_a_larger_second_vocabulary_is_not_cut_to_the_first(ckptfs, tmp_path):
    model = Gpt(vocab=80)
    model.weights[f"decoder.{EMBEDDING}"] = noise("decoder", 160, model.hidden)
    ckptfs.refuses(model.save(tmp_path, 2), f"decoder.{EMBEDDING}", "rules=", mp=1, vocab=67, vocab_multiple=8)
