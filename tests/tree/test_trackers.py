"""The newest tag is the one that the run's own loader would take."""

import json

import pytest
import torch

from convert.tiny import saved, tiny
from support.models import Gpt

MODEL = Gpt(layers=1)
TEXT, STATE = "latest_checkpointed_iteration.txt", "latest_train_state.pt"


def train_state(step, **more):
    return {"step": torch.tensor(step), "consumed_train_samples": torch.tensor(640)} | more


@pytest.fixture
def run(tmp_path):
    for tag in ("iter_0000010", "iter_0000020", "20", "30", "release"):
        MODEL.save(tmp_path / tag, 1)
    return tmp_path


def newest(ckptfs, run):
    return json.loads(ckptfs.run("inspect", run, "--json").stdout)["newest"]


@pytest.mark.parametrize(
    ("state", "tag"),
    [
        (train_state(10), "iter_0000010"),
        (train_state(10, release=torch.tensor(False)), "iter_0000010"),
        (train_state(10, release=torch.tensor(True)), "release"),
        ({"step": torch.tensor([20, 10], dtype=torch.int32)[1]}, "iter_0000010"),
    ],
)
def test_the_train_state_wins_over_the_text_tracker(ckptfs, run, state, tag):
    (run / TEXT).write_text("20")
    torch.save(state, run / STATE)
    assert newest(ckptfs, run) == tag


@pytest.mark.parametrize(
    ("state", "cause"), [(train_state(40), "iter_0000040"), (train_state(10.0), '"step"'), ({}, '"step"')]
)
def test_a_train_state_that_names_nothing_is_not_passed_over(ckptfs, run, state, cause):
    (run / TEXT).write_text("20")
    torch.save(state, run / STATE)
    ckptfs.refuses(run, STATE, cause, mp=2)


@pytest.mark.parametrize(
    ("tracker", "text", "tag"),
    [(TEXT, "20", "iter_0000020"), (TEXT, "0010\r\n", "iter_0000010"), (TEXT, "030", "30"), ("latest", "20", "20")],
)
def test_a_number_means_what_it_means_to_its_reader(ckptfs, run, tracker, text, tag):
    (run / tracker).write_text(text)
    assert newest(ckptfs, run) == tag


def test_a_converted_view_has_only_its_own_tracker(ckptfs, tmp_path):
    saved(tiny("llama"), tmp_path / "iter_0000010")
    torch.save(train_state(10), tmp_path / STATE)
    mount = ckptfs.mount(tmp_path, **{"as": "megatron"})
    assert not (mount / STATE).exists() and (mount / TEXT).read_text() == "release"
