"""Other projects' loaders, ready to use on a CPU. Each is imported on first use, since that takes seconds."""

import importlib
import sys
from pathlib import Path
from unittest.mock import MagicMock


def deepspeed_load(folder, mp, rank, version=None, **how):
    """What DeepSpeed's MegatronSDLoader makes of a folder of shards: (state, quantization scales)."""
    from deepspeed.runtime.state_dict_factory import SDLoaderFactory

    files = sorted(map(str, Path(folder).glob("mp_rank_*_model_states.pt")))
    _, state, (scales, _) = SDLoaderFactory.get_sd_loader(files, None, version=version).load(mp, rank, **how)
    return state, scales


def deepspeed_int8(shard, mp, bits=8, groups=64, extra_grouping=True):
    """What DeepSpeed's quantizer makes of one rank's state dict: (state dict, scales)."""
    from deepspeed.runtime.weight_quantizer import WeightQuantization

    return WeightQuantization(extra_grouping, mp).sd_quantize_megatron(shard.copy(), bits, groups)


def import_sat():
    """SwissArmyTransformer, with stand-ins for the loggers and data set libraries that only its trainer uses."""
    importlib.import_module("deepspeed")  # first, so that it does not take a stand-in for the real thing
    unused = ["wandb", "tensorboardX", "datasets"]
    sys.modules.update({name: MagicMock() for name in unused})
    try:
        return importlib.import_module("sat")
    finally:
        for name in unused:
            del sys.modules[name]
