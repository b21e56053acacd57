#!/usr/bin/env bash
# A scaling study over 1, 2, 4, ... tasks, up to all. From the checkout:
#   sbatch --ntasks=16 jobs/scale.sbatch CONFIG [KEY=VALUE ...]
#SBATCH --job-name=aclmpi-scale
#SBATCH --ntasks=4
#SBATCH --cpus-per-task=1
#SBATCH --mem-per-cpu=3G
#SBATCH --time=00:30:00

source "${ACLMPI_JOBS:-jobs}/common.sh"
counts=$SLURM_NTASKS
for ((n = 1; n < SLURM_NTASKS; n *= 2)); do counts+=,$n; done
launch scale "${@:-configs/default.yaml}" --ranks "$counts" --out "${OUT:-runs/scale-$SLURM_JOB_ID}"
