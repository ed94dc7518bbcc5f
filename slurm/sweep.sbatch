#!/bin/bash
# Workers that share one sweep through its folder. From the checkout, after `make install`:
#   sbatch slurm/sweep.sbatch main_waymo --data.root /shared/waymo
# Options before the script's name replace those below, such as --array=0-15 or --partition.
#SBATCH --job-name=reid-sweep
#SBATCH --array=0-3
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -eu

# Shortly before the time limit, queue up again. SLURM then ends this job, and the next one resumes its trials.
# One task of an array has the whole array's job id, so name the task.
job="${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
trap 'scontrol requeue "$job"; exit' USR1

# In the background, because bash runs a trap only between commands.
"${REID:-.venv/bin/reid}" sweep "$@" &
wait $!
