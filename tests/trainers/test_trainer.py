"""Checkpoints of transformers' Trainer, of models that no rules describe."""

import json
import shlex
import shutil

import pytest
import torch

from jobs import fsdp_job, trainer_job
from support.finetune import assert_holds, assert_same_losses, build, masters, model_class, published, train, trained
from support.mounts import listing
from support.trees import assert_same, load

AS_HF = {"as": "hf", "strict": "on"}


class Run:
    def __init__(self, folder, kind, ranks, **options):
        self.base = published(folder / "base", kind)
        self.options = options | {"model": self.base}
        self.weights = trained(trainer_job, ranks, folder, **self.options)
        self.root = folder / "run"
        self.checkpoint = self.root / "checkpoint-3"


@pytest.fixture(scope="module")
def zero3(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("zero3"), "gemma3", 3, zero=3, dtype="bf16", freeze="layers.0.mlp")


@pytest.fixture(scope="module")
def fsdp(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("fsdp"), "qwen3_moe", 2, fsdp="SHARDED_STATE_DICT")


@pytest.mark.parametrize("level", ["", "checkpoint-3", "checkpoint-3/global_step3"])
def test_zero3_opens_from_any_level(ckptfs, zero3, level):
    assert_holds(ckptfs.mount(zero3.root / level, **AS_HF), zero3.base, zero3.weights, torch.bfloat16)


def test_master_weights_are_those_of_zero_to_fp32(ckptfs, zero3):
    mount = ckptfs.mount(zero3.checkpoint, weights="master", **AS_HF)
    assert_holds(mount, zero3.base, masters(zero3.checkpoint))
    assert "weights=master" in ckptfs.mount(zero3.checkpoint, dtype="fp32", **AS_HF).log()


def test_master_weights_go_in_deepspeeds_own_files_too(ckptfs, zero3):
    state = load(ckptfs.mount(zero3.checkpoint, weights="master") / "global_step3/mp_rank_00_model_states.pt")
    expected = masters(zero3.checkpoint)
    assert_same({name: state["module"][name] for name in expected}, expected)


def test_a_model_without_master_weights_is_refused(ckptfs, zero3):
    export = ckptfs.export(zero3.checkpoint, **AS_HF)
    ckptfs.refuses(export, "no master weights", "dtype=fp32", weights="master")


def test_the_tokenizer_comes_along_or_from_config(ckptfs, zero3, tmp_path):
    run = shutil.copytree(zero3.root, tmp_path / "run")
    (run / "checkpoint-3/tokenizer.model").write_text("own")
    assert (ckptfs.mount(run, **AS_HF) / "tokenizer.model").read_text() == "own"
    other = shutil.copytree(zero3.base, tmp_path / "other")
    (other / "tokenizer.json").write_text("{}")
    names = listing(ckptfs.mount(run / "checkpoint-3", config=other, **AS_HF))
    assert "tokenizer.json" in names
    assert "tokenizer.model" not in names


def test_the_views_that_inspect_suggests_mount(ckptfs, zero3):
    lines = ckptfs.run("inspect", zero3.checkpoint).stdout.split("\nviews\n")[1].splitlines()
    commands = [shlex.split(line, comments=True) for line in lines]
    assert [words[-1] for words in commands] == ["as=hf", "as=hf,weights=master", "dp=6"]
    for words in commands:
        ckptfs.mount(words[1], strict="on", **dict(option.split("=") for option in words[-1].split(",")))


def test_verify_compares_it_with_the_folder_that_omits_the_tied_head(ckptfs, zero3, tmp_path):
    model = model_class(zero3.base).from_pretrained(zero3.base, dtype=torch.bfloat16)
    model.load_state_dict(zero3.weights)
    model.save_pretrained(tmp_path)
    ckptfs.run("verify", zero3.checkpoint, tmp_path)
    assert "model.embed_tokens.weight" in ckptfs.run("verify", zero3.checkpoint, zero3.base, status=1).stdout


@pytest.mark.parametrize(
    ("kind", "have", "want", "options"),
    [
        ("qwen3", 2, 3, {"zero": 2, "wrap": True}),
        ("gpt_neox", 2, 1, {"zero": 2}),
        ("gemma3", 3, 2, {"zero": 3, "freeze": "layers.0.mlp"}),
        ("qwen3", 2, 1, {"zero": 3, "lora": {"r": 4, "target_modules": ["q_proj", "down_proj"]}}),
    ],
    ids=["wrapped", "names like Megatron's", "frozen", "lora"],
)
def test_it_resumes_on_another_number_of_ranks(ckptfs, tmp_path, kind, have, want, options):
    options = options | {"model": published(tmp_path / "base", kind)}
    train(trainer_job, have, save=tmp_path / "run", **options)
    source = tmp_path / "run/checkpoint-3"
    view = ckptfs.mount(tmp_path / "run", dp=want, strict="on") / source.name
    states = {path.name: path.read_bytes() for path in view.glob("rng_state*")}
    names = [f"rng_state_{rank}.pth" for rank in range(want)] if want > 1 else ["rng_state.pth"]
    assert states == {name: (source / f"rng_state_{rank % have}.pth").read_bytes() for rank, name in enumerate(names)}
    resumed = train(trainer_job, want, load=view, **options)
    assert_same_losses(resumed, train(trainer_job, have, load=source, **options))
    if "lora" in options:
        ckptfs.refuses(source, "lora=merge", **AS_HF)


def test_wrappers_go_from_the_middle_of_names(ckptfs, tmp_path):
    run = Run(tmp_path, "qwen3", 2, zero=2, dtype="bf16", wrap=True)
    bare = {
        name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", ""): tensor
        for name, tensor in masters(run.checkpoint).items()
    }
    assert_holds(ckptfs.mount(run.checkpoint, weights="master", **AS_HF), run.base, bare)

    megatron = ckptfs.export(run.checkpoint, weights="master", mp=2, strict="on", **{"as": "megatron"})
    assert_holds(ckptfs.mount(megatron, **AS_HF), run.base, bare)


@pytest.mark.parametrize("level", ["", "checkpoint-3", "checkpoint-3/pytorch_model_fsdp_0"])
def test_fsdp_opens_from_any_level(ckptfs, fsdp, level):
    ckptfs.refuses(fsdp.root / level, "config=", **AS_HF)
    assert_holds(ckptfs.mount(fsdp.root / level, config=fsdp.base, **AS_HF), fsdp.base, fsdp.weights)


def test_fsdp_needs_no_view_to_resume(ckptfs, fsdp):
    ckptfs.refuses(fsdp.checkpoint, "leave out dp=", dp=3)


def test_a_distributed_checkpoint_of_an_encoder_decoder_opens(ckptfs, tmp_path):
    base = published(tmp_path / "base", "t5")
    weights = trained(fsdp_job, 3, tmp_path, model=base, dcp=True)
    mount = ckptfs.mount(tmp_path / "run", config=base / "config.json", dtype="bfloat16", **AS_HF)
    assert_holds(mount, base, weights, torch.bfloat16)
    assert json.loads((mount / "config.json").read_text())["dtype"] == "bfloat16"


def test_a_finished_run_shows_its_final_model(ckptfs, zero3, tmp_path):
    run = shutil.copytree(zero3.root, tmp_path / "run")
    final = build("gemma3")
    final.save_pretrained(run)
    mount = ckptfs.mount(run, **AS_HF)
    assert_holds(mount, zero3.base, final.state_dict())
    assert_holds(mount / "checkpoint-3", zero3.base, zero3.weights, torch.bfloat16)
    assert (ckptfs.mount(run, dp=4, strict="on") / "checkpoint-3/rng_state_3.pth").exists()


def test_the_config_of_an_unrelated_folder_is_not_taken(ckptfs, fsdp, tmp_path):
    shutil.copytree(fsdp.checkpoint / "pytorch_model_fsdp_0", published(tmp_path, "t5") / "other")
    ckptfs.refuses(tmp_path / "other", "config=", **AS_HF)


def test_a_chat_template_from_config_joins_the_sources_tokenizer(ckptfs, fsdp, tmp_path):
    run, base = shutil.copytree(fsdp.root, tmp_path / "run"), shutil.copytree(fsdp.base, tmp_path / "base")
    (run / "checkpoint-3/tokenizer.json").write_text("{}")
    (base / "chat_template.jinja").write_text("")
    assert {"tokenizer.json", "chat_template.jinja"} <= set(listing(ckptfs.mount(run, config=base, **AS_HF)))
