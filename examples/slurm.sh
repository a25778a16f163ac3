#!/usr/bin/env bash
# sbatch examples/slurm.sh [OPTIONS], from a clone on a shared disk in which `./run.sh data fetch 18` has been run.
# The Python 3.15 that made .venv must be at the same path on every node.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=1:00:00
#SBATCH --requeue
#SBATCH --signal=TERM@120
set -euo pipefail

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun --kill-on-bad-exit ./run.sh \
  --nnodes "$SLURM_NNODES" --rdzv-backend c10d --rdzv-endpoint "$first:29400" --rdzv-id "$SLURM_JOB_ID" \
  --recipe muon --checkpoint-dir "checkpoints/$SLURM_JOB_ID" --resume "$@"
