#!/usr/bin/env bash
# One run for each seed. From the checkout:  sbatch jobs/seeds.sbatch CONFIG [KEY=VALUE ...]
# Afterwards:  aclmpi report runs/job-ID/seed-*
#SBATCH --job-name=aclmpi-seeds
#SBATCH --array=0-2
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=1
#SBATCH --mem-per-cpu=3G
#SBATCH --time=02:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

source "${ACLMPI_JOBS:-jobs}/common.sh"
seed=$SLURM_ARRAY_TASK_ID
train "${OUT:-runs/job-$SLURM_ARRAY_JOB_ID}/seed-$seed" "${@:-configs/default.yaml}" "seed=$seed"
