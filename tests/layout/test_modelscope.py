"""ModelScope's model folders and MegatronHook's files, judged by ModelScope's own models and loaders."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from modelscope.utils.megatron_utils import convert_megatron_checkpoint
from modelscope.utils.nlp.load_checkpoint import pre_load

from convert.tiny import assert_logits, logits, opened
from layout.modelscope_models import CONFIG, empty, filled, gpt3, gpt_moe, hook, job, mglm_utils, moe_config, share
from support.models import Gpt, save_files, shard_name
from support.mounts import listing
from support.trees import assert_same, load, shares_storage

SIZES = [(1, 4), (4, 1), (4, 6)]
AS_HF = {"as": "hf"}
TOKENS = torch.tensor([[3, 95, 41, 0, 77, 5, 5]])


def write_settings(folder, configuration, config=CONFIG):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "configuration.json").write_text(json.dumps(configuration))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def configuration_of(folder):
    return json.loads((folder / "configuration.json").read_text())


def block(mp, **further):
    return {"world_size": mp, "tensor_model_parallel_size": mp, **further}


def assert_holds(model, kind, mp, rank, label=""):
    assert_same(model.state_dict(), filled(kind, mp, rank, label).state_dict(), f"rank {rank} of {mp}")


def save_model(folder, kind, mp, **configuration):
    save_files(folder / "model", (filled(kind, mp, rank).state_dict() for rank in range(mp)))
    return write_settings(folder, {"model": {"type": kind}} | configuration)


def shrunk(model):
    """Its weights, small enough that the activation is not saturated."""
    return {name: tensor / 4 for name, tensor in model.state_dict().items()}


def own_logits(model, weights, *inputs):
    model.load_state_dict(weights)
    with torch.no_grad():
        return model.eval()(TOKENS, *inputs)[0]


# ---- GPT-3 and PLUG ----


@pytest.mark.parametrize("kind", ["gpt3", "plug"])
@pytest.mark.parametrize(("saved", "mp"), SIZES)
def test_model_folders(ckptfs, tmp_path, kind, saved, mp):
    mount = ckptfs.mount(save_model(tmp_path, kind, saved, megatron=block(saved, seed=5)), mp=mp)
    assert f"a modelscope-{kind} checkpoint" in mount.log()
    assert listing(mount / "model") == [shard_name(rank) for rank in range(mp)]
    assert configuration_of(mount) == {"model": {"type": kind}, "megatron": block(mp, seed=5)}
    for rank in range(mp):
        model, weights = empty(kind, mp, rank), pre_load(rank, mount, "model")
        model.load_state_dict(weights)
        assert_holds(model, kind, mp, rank)
    if kind == "plug":
        assert shares_storage(
            weights["cls.predictions.decoder_weight"], weights["bert.embeddings.word_embeddings.weight"]
        )


def test_modelscopes_own_merge_agrees(ckptfs, tmp_path, monkeypatch):
    source = save_model(tmp_path / "source", "gpt3", 4)
    mount = ckptfs.mount(source, mp=2)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    convert_megatron_checkpoint(empty("gpt3", 2, 1), source, tmp_path / "merged")
    assert_same(load(mount / "model" / shard_name(1)), load(tmp_path / "merged" / shard_name(1)), ordered=False)


def test_a_job_that_split_on_load_is_told_the_new_size(ckptfs, tmp_path):
    source = save_model(tmp_path, "gpt3", 1, megatron=block(2, checkpoint_tensor_model_parallel_size=1))
    assert configuration_of(ckptfs.mount(source, mp=3))["megatron"] == block(3, checkpoint_tensor_model_parallel_size=3)


def test_a_block_replaces_plugs_built_in_sizes(ckptfs, tmp_path):
    source = save_model(tmp_path, "plug", 2, model={"type": "plug", "world_size": 2})
    want = {"model": {"type": "plug", "world_size": 3}, "megatron": block(3, version="v1", seed=1234)}
    assert configuration_of(ckptfs.mount(source, mp=3)) == want


def test_the_block_is_rewritten_beside_a_newer_model_folder(ckptfs, tmp_path):
    source = save_model(tmp_path, "gpt3", 2, megatron=block(2))
    save_model(source / "tuned", "gpt3", 4, megatron=block(4))
    mount = ckptfs.mount(source, mp=3)
    assert configuration_of(mount)["megatron"] == configuration_of(mount / "tuned")["megatron"] == block(3)


@pytest.mark.parametrize("kind", ["gpt3", "plug"])
def test_wrong_sizes_are_refused(ckptfs, tmp_path, kind):
    source = save_model(tmp_path, kind, 2)
    ckptfs.refuses(source, "12 attention heads", "valid sizes: 1 2 3 4 6 12", mp=8)
    (source / "model" / shard_name(1)).unlink()
    ckptfs.refuses(source, "restore the missing", mp=1)


@pytest.mark.parametrize("changes", [{}, {"layernorm_epsilon": 1e-2, "bias_gelu_fusion": False, "hidden_act": "relu"}])
def test_gpt3_as_hf(ckptfs, tmp_path, changes):
    save_files(tmp_path / "model", (shrunk(filled("gpt3", 2, rank)) for rank in range(2)))
    write_settings(tmp_path, {"model": {"type": "gpt3"}}, CONFIG | changes)
    weights = shrunk(filled("gpt3", 1, 0))
    config = gpt3.GPT3Config(**CONFIG | changes)
    want = own_logits(gpt3.GPT3Model(config), weights)
    model = opened(ckptfs.mount(tmp_path, **AS_HF))
    assert_logits(logits(model, TOKENS), want)
    assert model.config.layer_norm_epsilon == config.layernorm_epsilon

    (tmp_path / "config.json").unlink()
    ckptfs.refuses(tmp_path, "does not record heads, vocab, norm_eps, activation, residual_after_norm", **AS_HF)


def test_an_unknown_type_needs_qkv(ckptfs, tmp_path):
    """Its `iteration` would otherwise be a sign of blocks."""
    model = Gpt(version=2)
    files = [{"module": model.shard(2, rank), "iteration": 1} for rank in range(2)]
    save_files(tmp_path / "model", files)
    write_settings(tmp_path, {"model": {"type": "novel"}, "megatron": block(2)})
    ckptfs.refuses(tmp_path, "novel", "qkv=", mp=3)
    mount = ckptfs.mount(tmp_path, mp=3, qkv="interleaved")
    assert_same(pre_load(2, mount, "model"), model.shard(3, 2))
    assert configuration_of(mount)["megatron"] == block(3)


# ---- GLM and mGLM ----


@pytest.mark.parametrize("kind", ["mglm", "mglm-relative"])
@pytest.mark.parametrize("family", ["glm", "modelscope-mglm"])
def test_glm(ckptfs, tmp_path, kind, family):
    source = tmp_path / "source"
    save_files(source / "release", ({"module": filled(kind, 4, rank).state_dict()} for rank in range(4)))
    (source / "latest_checkpointed_iteration.txt").write_text("release")
    if family != "glm":
        write_settings(source, {"pipeline": {"type": "mglm-text-summarization"}}, {})
        ckptfs.refuses(source, "16 attention heads", mp=32)
    mount = ckptfs.mount(source)
    assert f"a {family} checkpoint" in mount.log()
    for mp, rank in [(1, 0), (2, 1), (8, 0), (8, 5)]:
        model, view = empty(kind, mp, rank), mount / f"mp{mp}"
        mglm_utils.load_checkpoint(model, None, None, SimpleNamespace(load=view, deepspeed=False, finetune=True))
        assert_holds(model, kind, mp, rank)
        assert family == "glm" or configuration_of(view)["megatron"] == block(mp, version="v1", seed=1234)
    assert "vocab" not in mount.log()


def test_a_flat_folder_of_glms_gpt2_as_hf(ckptfs, tmp_path, monkeypatch):
    """GLM's files record none of its settings."""
    monkeypatch.setattr(job, "library", "v1")
    source = save_files(tmp_path / "flat", ({"module": shrunk(filled("glm-gpt2", 2, rank))} for rank in range(2)))
    given = {"qkv": "blocks", "heads": 16, "vocab": 96, **AS_HF}
    ckptfs.refuses(source, "does not record norm_eps, activation, residual_after_norm", **given)

    rules = tmp_path / "rules.json"
    rules.write_text(
        json.dumps({"facts": {"norm_eps": 1e-5, "activation": "'gelu_new'", "residual_after_norm": False}})
    )
    model = filled("glm-gpt2", 1, 0)
    want = own_logits(model, shrunk(model), torch.arange(7)[None], torch.tensor(0))
    assert_logits(logits(opened(ckptfs.mount(source, rules=rules, **given)), TOKENS), want)


# ---- GPT-MoE ----


def expert_name(expert, rank):
    return f"layer_0_expert_{expert}_mp_rank_{rank:02d}_model_states.pt"


def nested(weights):
    """GPTMoEModel loads only Megatron's nested dicts."""

    def below(prefix):
        return {name.partition(prefix)[2]: weight for name, weight in weights.items() if prefix in name}

    embedding = {table: below(f".{table}.") for table in ["word_embeddings", "position_embeddings"]}
    return {"language_model": {"embedding": embedding, "encoder": below(".encoder.")}}


def moe_files(kind, mp):
    files = {}
    for rank in range(mp):
        weights = filled(kind, mp, rank).state_dict()
        for expert in range(3):
            names = [name for name in weights if f".deepspeed_experts.{expert}." in name]
            files[expert_name(expert, rank)] = {name: weights.pop(name) for name in names}
        files[f"mp_rank_{rank:02d}/model_rng.pt"] = {"model": nested(weights), "iteration": 3}
    return files


def save_moe(folder, kind, mp):
    for name, content in moe_files(kind, mp).items():
        (folder / "model" / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save(content, folder / "model" / name)
    configuration = {"model": {"type": "gpt-moe"}, "megatron": block(mp, version="moe", world_size=8)}
    return write_settings(folder, configuration, moe_config(kind == "moe-cut"))


def assert_moe(mount, kind, mp):
    assert_same(
        {name: load(mount / "model" / name) for name in listing(mount / "model")}, moe_files(kind, mp), ordered=False
    )
    model = empty(kind, mp, mp - 1)
    gpt_moe.load_checkpoint(model, mount, num_experts=[3], load_ds_ckpts=False)
    assert_holds(model, kind, mp, mp - 1)


@pytest.mark.parametrize("kind", ["moe-cut", "moe-whole"])
@pytest.mark.parametrize(("saved", "mp"), SIZES)
def test_gpt_moe(ckptfs, tmp_path, kind, saved, mp):
    mount = ckptfs.mount(save_moe(tmp_path, kind, saved), mp=mp)
    assert "a modelscope-gpt-moe checkpoint" in mount.log()
    assert configuration_of(mount)["megatron"] == block(mp, version="moe", world_size=12 if mp == 6 else 8)
    assert_moe(mount, kind, mp)


def test_gpt_moe_without_experts_is_not_taken_for_early_megatron(ckptfs, tmp_path):
    """Its `iteration` would otherwise be a sign of blocks."""

    def files(mp):
        states = ({"model": nested(filled("gpt3", mp, rank).state_dict()), "iteration": 3} for rank in range(mp))
        return {f"mp_rank_{rank:02d}/model_optim_rng.pt": state for rank, state in enumerate(states)}

    for name, state in files(4).items():
        (tmp_path / "model" / name).parent.mkdir(parents=True)
        torch.save(state, tmp_path / "model" / name)
    write_settings(tmp_path, {"model": {"type": "gpt-moe"}, "megatron": block(4)})
    for mp in 1, 6, 12:
        mount = ckptfs.mount(tmp_path, mp=mp)
        assert_same({name: load(mount / "model" / name) for name in listing(mount / "model")}, files(mp))
        assert configuration_of(mount)["megatron"] == block(mp)
    assert opened(ckptfs.mount(tmp_path, **AS_HF)).config.layer_norm_epsilon == gpt_moe.GPTMoEConfig().layernorm_epsilon
    shutil.rmtree(tmp_path / "model/mp_rank_03")
    ckptfs.refuses(tmp_path, "restore the missing", mp=1)


def test_one_copy_of_a_whole_expert_is_enough(ckptfs, tmp_path):
    (save_moe(tmp_path, "moe-whole", 2) / "model" / expert_name(1, 0)).unlink()
    assert_moe(ckptfs.mount(tmp_path, mp=3), "moe-whole", 3)


def test_a_missing_piece_of_an_expert_is_refused(ckptfs, tmp_path):
    (save_moe(tmp_path, "moe-cut", 2) / "model" / expert_name(1, 1)).unlink()
    ckptfs.refuses(tmp_path, expert_name(1, 1), "missing", mp=3)


def test_experts_are_not_guessed_to_be_whole(ckptfs, tmp_path):
    (save_moe(tmp_path, "moe-cut", 1) / "config.json").unlink()
    ckptfs.refuses(tmp_path, "enable_expert_tensor_parallelism", "rules=FILE", mp=2)


def test_the_experts_optimizer_can_only_be_dropped(ckptfs, tmp_path):
    torch.save({}, save_moe(tmp_path, "moe-cut", 1) / "model" / "expp_rank_0_mp_rank_00_optim_states.pt")
    ckptfs.refuses(tmp_path, "expp_rank_0", "optimizer=drop", mp=2)
    assert ckptfs.run("verify", tmp_path).stdout.startswith("ok")
    assert_moe(ckptfs.mount(tmp_path, mp=2, optimizer="drop"), "moe-cut", 2)


# ---- MegatronHook ----


def trainer_of(model):
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    return SimpleNamespace(model=model, optimizer=optimizer, lr_scheduler=scheduler, unwrap_module=lambda model: model)


def trained(kind, mp, rank, prefix):
    """Adam works element by element, so a step on pieces of one gradient gives pieces of one state."""
    trainer = trainer_of(filled(kind, mp, rank, prefix))
    for name, parameter in trainer.model.named_parameters():
        parameter.grad = share(trainer.model, name, parameter, f"{prefix} gradient")
    trainer.optimizer.step()
    trainer.lr_scheduler.step()
    return trainer


def save_by_hook(folder, kind, sizes):
    output = write_settings(folder / "output", {"model": {"type": kind}, "megatron": block([*sizes.values()][-1])})
    for prefix, mp in sizes.items():
        shutil.rmtree(output / "model", ignore_errors=True)
        (output / "model").mkdir()
        for rank in range(mp):
            meta = {"epoch": int(prefix[-1]), "rng_state": {"cpu": torch.full([4], rank)}}
            hook.MpuProcessor().save_checkpoints(trained(kind, mp, rank, prefix), str(folder / prefix), output, meta)
    return folder


def resume(kind, mp, rank, path):
    trainer = trainer_of(empty(kind, mp, rank))
    return trainer, hook.MpuProcessor().load_checkpoints(str(path), trainer, load_all_state=True, strict=True)


def states_of(trainer):
    return [part.state_dict() for part in (trainer.model, trainer.optimizer, trainer.lr_scheduler)]


@pytest.mark.parametrize("kind", ["gpt3", "plug"])
def test_the_hook_resumes_from_each_prefix(ckptfs, tmp_path, kind):
    source = save_by_hook(tmp_path, kind, {"epoch_1": 1, "epoch_2": 2})
    assert (source / f"epoch_2_{shard_name(1)}").samefile(source / "output" / "model" / shard_name(1))
    mount = ckptfs.mount(source)
    for mp in (1, 3):
        view = mount / f"mp{mp}"
        assert len(listing(view)) == 5 * mp + 2
        assert configuration_of(view / "output")["megatron"] == block(mp)
        for rank in range(mp):
            for epoch in (1, 2):
                trainer, meta = resume(kind, mp, rank, view / f"epoch_{epoch}")
                assert meta["epoch"] == epoch
                assert_same(states_of(trainer), states_of(trained(kind, mp, rank, f"epoch_{epoch}")))
            linked, _ = resume(kind, mp, rank, view / "output" / "model")
            assert_same(linked.model.state_dict(), trainer.model.state_dict())


def test_the_hooks_files_alone_tell_gpt3(ckptfs, tmp_path):
    shutil.rmtree(save_by_hook(tmp_path, "gpt3", {"epoch_1": 2}) / "output")
    trainer, _ = resume("gpt3", 3, 1, ckptfs.mount(tmp_path, mp=3) / "epoch_1")
    assert_same(states_of(trainer), states_of(trained("gpt3", 3, 1, "epoch_1")))


def test_the_hook_loads_a_view_without_the_optimizer(ckptfs, tmp_path):
    mount = ckptfs.mount(save_by_hook(tmp_path, "gpt3", {"epoch_1": 2}), mp=1, optimizer="drop")
    trainer, meta = resume("gpt3", 1, 0, mount / "epoch_1")
    assert (meta["epoch"], trainer.optimizer.state) == (1, {})
    assert_same(trainer.model.state_dict(), trained("gpt3", 1, 0, "epoch_1").model.state_dict())


def test_a_wrong_or_missing_trainer_state_is_refused(ckptfs, tmp_path):
    source = save_by_hook(tmp_path, "gpt3", {"epoch_1": 2, "epoch_2": 2})
    name = "epoch_1_mp_rank_01_trainer_state.pth"
    shutil.copy(source / name.replace("epoch_1", "epoch_2"), source / name)
    ckptfs.refuses(source, name, "meta.epoch", mp=1)
    (source / name).unlink()
    ckptfs.refuses(source, name, "missing", mp=1)


@pytest.mark.parametrize(("mp", "world_size"), [(2, 8), (4, 16), (1, 4)])
def test_the_world_keeps_its_data_parallel_replicas(ckptfs, tmp_path, mp, world_size):
    save_model(tmp_path, "gpt3", 2, megatron=block(2, world_size=8))
    settings = json.loads((ckptfs.mount(tmp_path, mp=mp, dtype="bf16") / "configuration.json").read_text())
    assert settings["megatron"] == block(mp, world_size=world_size)
