#!/usr/bin/env bash
# A study, over as many time limits as it takes. From the checkout:
#   sbatch jobs/study.sbatch FILE [--only NAME] [--seeds N] [--short] [KEY=VALUE ...]
# Options to sbatch override the lines below; add --gres=gpu:N for GPUs. OUT names the folder.
#SBATCH --job-name=aclmpi-study
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=1
#SBATCH --mem-per-cpu=3G
#SBATCH --time=02:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

source "${ACLMPI_JOBS:-jobs}/common.sh"
requeueing study "$@" ${OUT:+--out "$OUT"}
