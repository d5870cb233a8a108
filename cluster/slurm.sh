#!/bin/bash
#SBATCH --job-name=dtrain --nodes=2 --ntasks-per-node=1 --cpus-per-task=8 --mem=32G
# One fit on a cluster that lasts as long as the job. Submit it from a folder that all nodes share,
# with dtrain on PATH:
#   sbatch slurm.sh train.parquet --label y -o model.json
set -euo pipefail

cluster=(--scheduler-file "$PWD/scheduler-$SLURM_JOB_ID.json")
trap 'dtrain cluster down "${cluster[@]}"; wait' EXIT

# For InfiniBand, replace --host with --interface ib0.
dtrain cluster up "${cluster[@]}" --host "$(hostname)" --workers 0

# The scheduler and the client share the first node, so the workers get 80% of the job's memory.
# For GPUs, replace --threads and --memory with --gpus, and give the fit --device cuda.
srun dtrain cluster join "${cluster[@]}" --foreground --threads "$SLURM_CPUS_PER_TASK" \
    --memory "$((SLURM_MEM_PER_NODE * 80 / 100))MiB" --scratch "${SLURM_TMPDIR:-${TMPDIR:-/tmp}}" &

dtrain fit "${cluster[@]}" --workers "$SLURM_JOB_NUM_NODES" --wait 5m "$@"
