#!/bin/bash
# One run on several nodes, with one task per GPU. From the checkout, after `make install`:
#   sbatch slurm/fit.sbatch --config point_transformer --data.root /shared/waymo --out runs/long --trainer.max_epochs 3200
# Options before the script's name replace those below. Keep --ntasks-per-node equal to --gpus-per-node.
#SBATCH --job-name=reid-fit
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --mem=64G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -eu

# Shortly before the time limit, queue up again. The next job resumes from the run folder's last save.
# "B:" above keeps the signal from the tasks, where Lightning would write a checkpoint of its own elsewhere.
trap 'scontrol requeue "$SLURM_JOB_ID"; exit' USR1

export OMP_NUM_THREADS="$SLURM_CPUS_PER_TASK"
# In the background, because bash runs a trap only between commands.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" "${REID:-.venv/bin/reid}" fit \
  --trainer.num_nodes="$SLURM_JOB_NUM_NODES" --trainer.devices="$SLURM_NTASKS_PER_NODE" "$@" &
wait $!
