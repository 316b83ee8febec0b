#!/bin/bash
# Trains on two nodes with four GPUs each, and goes on by itself after a preemption or the time limit.
#
#   sbatch examples/slurm.sbatch runs/big --config tribes-0.8b-32x32
#
# Submit it from the clone's root, after `make setup` on a machine with a GPU. Every node must see the
# run folder and the Hugging Face cache.
#SBATCH --job-name=tribes
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

run=${1:?Give the run folder, and then any flags of train.py.}
shift
if [[ -f $run/config.json ]]; then
    start=(--resume "$run")
else
    start=(--out "$run" "$@")
fi

# Two minutes before the time limit. Requeueing sends SIGTERM to the trainers, which pauses them.
trap 'scontrol requeue "$SLURM_JOB_ID"; wait' USR1

# JAX gives each task one GPU. In the background, since bash holds a trap back during a foreground command.
srun .venv/bin/python train.py --distributed "${start[@]}" &
wait $!
