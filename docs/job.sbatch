#!/bin/bash
#SBATCH --job-name=train-mp4
#SBATCH --ntasks=4
#
# Starts four ranks from a checkpoint of any size. Every node mounts it for itself, once for all its ranks.
#
#   sbatch job.sbatch CHECKPOINT COMMAND...     with {} in COMMAND for the folder to load
set -euo pipefail

source=$1
shift
options=mp=$SLURM_NTASKS,cache_dir=${TMPDIR:-/tmp}/ckptfs-cache-$UID # on the node's own disk

srun ckptfs run "$source" -o "$options" -- "$@"
