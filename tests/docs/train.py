"""Stands for a user's job in the manual: each rank reads its shard, and keeps it and the folder's name in loaded/."""

import argparse
import os
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--load", type=Path, default=os.environ.get("CKPTFS_DIR"))
folder = parser.parse_known_args()[0].load

launchers = {"RANK": "torchrun", "OMPI_COMM_WORLD_RANK": "mpirun", "SLURM_PROCID": "srun"}
launcher, rank = next(((name, int(os.environ[key])) for key, name in launchers.items() if key in os.environ), ("", 0))
shard = folder / (folder / "latest").read_text() / f"mp_rank_{rank:02}_model_states.pt"

kept = Path("loaded", launcher)
kept.mkdir(parents=True, exist_ok=True)
(kept / shard.name).write_bytes(shard.read_bytes())
(kept / f"folder{rank}").write_text(str(folder))
