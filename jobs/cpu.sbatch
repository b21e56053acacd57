#!/usr/bin/env bash
# A run on CPU nodes. From the checkout:  sbatch jobs/cpu.sbatch CONFIG [KEY=VALUE ...]
# Options to sbatch override the lines below, and OUT names the run folder.
#SBATCH --job-name=aclmpi
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=1
#SBATCH --mem-per-cpu=3G
#SBATCH --time=02:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

source "${ACLMPI_JOBS:-jobs}/common.sh"
train "${OUT:-runs/job-$SLURM_JOB_ID}" "${@:-configs/default.yaml}"
