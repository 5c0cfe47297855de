#!/bin/bash
# One rank a task, through torch.distributed. The job succeeds only on a pass. Arguments go to `rankproof sweep`.
#
#   sbatch --nodes=16 --ntasks-per-node=8 --gpus-per-node=8 sweep.sbatch --backend nccl --duration 10m
#   sbatch --nodes=4 sweep.sbatch --backend gloo --profile quick
#
#SBATCH --job-name=rankproof
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=00:30:00
# A minute before the time limit, the ranks are asked for the report so far.
#SBATCH --signal=TERM@60
set -euo pipefail

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

# When a rank dies, the others get 30 s in which to name it and write the report.
srun --kill-on-bad-exit=0 --wait=30 "${PYTHON:-python}" -m rankproof sweep --json "rankproof-$SLURM_JOB_ID.json" "$@"
