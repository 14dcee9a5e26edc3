"""ZeRO checkpoints of MiCS, of AutoTP under ZeRO-3, and of Lightning."""

import gc
import os

import deepspeed
import pytest
import pytorch_lightning as lightning
import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DeepSpeedStrategy

from jobs.fsdp_job import GLOBAL_BATCH, mean_over_ranks, my_batch, sample
from jobs.job import start_distributed
from support.finetune import assert_holds, assert_same_losses, build, masters, published
from support.mounts import listing
from support.ranks import run_ranks

AS_HF = {"as": "hf", "strict": "on"}
BUCKETS = {"reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}


def allow_mics_on_cpu():
    """gloo has no coalesced collectives, and in DeepSpeed 0.19 MiCS cannot load a checkpoint."""

    def gather_each(outputs, inputs, group, **_):
        for output, piece in zip(outputs, inputs, strict=True):
            work = dist.all_gather_into_tensor(output, piece, group=group, async_op=True)
            work.wait()
        return work

    deepspeed.comm.all_gather_coalesced = gather_each
    deepspeed.comm.has_all_reduce_coalesced = lambda: False
    deepspeed.accelerator.get_accelerator().on_accelerator = lambda _: True
    del deepspeed.runtime.zero.mics.MiCS_Optimizer.load_state_dict  # it only calls ZeRO-3's, but lacks an argument


def train_zero3(ranks, group=-1, tp=1, load=None, save=None):
    """Three steps, under MiCS if `group` is given. AutoTP takes all ranks or none. Returns the loss by step."""

    def run(_rank):
        gc.freeze()
        start_distributed()
        zero = {"stage": 3, "mics_shard_size": group, **BUCKETS}
        config = {"train_batch_size": GLOBAL_BATCH, "gradient_clipping": 0.0, "zero_optimization": zero}
        model = build("qwen3").train()
        if group > 0:
            allow_mics_on_cpu()
            deepspeed.zero.MiCS_Init(module=model, config_dict_or_path=config)
            for param in model.parameters():  # DeepSpeed 0.19 would scatter gradients over all ranks, and hang
                param.ds_process_group = param.comm.param_shard_group
        if tp > 1:
            config["tensor_parallel"] = {"autotp_size": tp}
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        assert not load or engine.load_checkpoint(load)[0]
        losses = {}
        for step in range(engine.global_steps, engine.global_steps + 3):
            indices = range(step * GLOBAL_BATCH, (step + 1) * GLOBAL_BATCH)
            tokens = torch.stack([sample(index) for index in indices]) if tp > 1 else my_batch(step)
            loss = engine(input_ids=tokens, labels=tokens).loss
            engine.backward(loss)
            engine.step()
            losses[step + 1] = mean_over_ranks(loss)
        if save:
            engine.save_checkpoint(save)
        return losses

    return run_ranks(ranks, run)[0]


@pytest.fixture(scope="module")
def mics(tmp_path_factory):
    """Two groups of two ranks."""
    root = tmp_path_factory.mktemp("mics")
    train_zero3(4, 2, save=str(root))
    return root


def test_mics_opens_in_transformers(ckptfs, mics, tmp_path):
    base = published(tmp_path, "qwen3")
    assert_holds(ckptfs.mount(mics, config=base, **AS_HF), base, masters(mics))


def test_mics_keeps_its_groups_if_it_can(ckptfs, mics):
    continued = train_zero3(4, 2, load=str(mics))
    assert listing(ckptfs.mount(mics, dp=6, strict="on") / "global_step3") == listing(mics / "global_step3")
    assert_same_losses(train_zero3(2, 2, load=str(ckptfs.mount(mics, dp=2, strict="on"))), continued)
    regrouped = ckptfs.mount(mics, dp=3)
    assert "set mics_shard_size to 3" in regrouped.log()
    assert_same_losses(train_zero3(3, 3, load=str(regrouped)), continued)


def test_autotp_under_zero3_resumes_without_it(ckptfs, tmp_path):
    train_zero3(2, tp=2, save=str(tmp_path))
    view = ckptfs.mount(tmp_path, mp=1, dp=2, strict="on")
    assert_same_losses(train_zero3(2, load=str(view)), train_zero3(2, tp=2, load=str(tmp_path)))


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = build("qwen3").train()
        self.losses = {}

    def training_step(self, _batch):
        tokens = my_batch(self.global_step)
        loss = self.net(input_ids=tokens, labels=tokens).loss
        self.losses[self.global_step + 1] = mean_over_ranks(loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


class OnCpu(DeepSpeedStrategy):
    """Lightning offers DeepSpeed only on GPUs, though it runs on gloo."""

    root_device = torch.device("cpu", 0)

    def setup_environment(self):
        super(DeepSpeedStrategy, self).setup_environment()

    def setup_distributed(self):
        self.set_world_ranks()
        start_distributed()


def train_lightning(ranks, stage, steps, load=None, save=None):
    """Trains until `steps`. Returns the loss by step."""

    def run(_rank):
        gc.freeze()
        os.environ.update(MASTER_ADDR="127.0.0.1", TORCHELASTIC_RUN_ID="test", GROUP_RANK="0")
        os.environ["LOCAL_WORLD_SIZE"] = str(ranks)
        config = {
            "train_micro_batch_size_per_gpu": GLOBAL_BATCH // ranks,
            "zero_optimization": {"stage": stage, **BUCKETS},
        }
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=ranks,
            strategy=OnCpu(config=config),
            max_steps=steps,
            barebones=True,
            use_distributed_sampler=False,
        )
        module = Lit()
        trainer.fit(module, torch.utils.data.DataLoader(range(3)), ckpt_path=load)
        if save:
            trainer.save_checkpoint(save)
        return module.losses

    return run_ranks(ranks, run)[0]


@pytest.mark.parametrize("stage", [2, 3])
def test_lightning_opens_and_resumes(ckptfs, tmp_path, stage):
    base, source = published(tmp_path / "base", "qwen3"), tmp_path / "run/last.ckpt"
    train_lightning(2, stage, 3, save=source)
    weights = {name.removeprefix("net."): tensor for name, tensor in masters(source).items()}
    assert_holds(ckptfs.mount(source, config=base, **AS_HF), base, weights)
    view = ckptfs.mount(source.parent, dp=1, strict="on") / source.name
    assert_same_losses(train_lightning(1, stage, 6, load=view), train_lightning(2, stage, 6, load=source))
