#!/usr/bin/env bash
# One rank for each GPU. From the checkout:  sbatch jobs/gpu.sbatch CONFIG [KEY=VALUE ...]
# Keep --ntasks-per-node equal to the GPUs of a node. Every rank then sees all of them, which
# NCCL needs for direct transfers, and takes the one with its local rank.
#SBATCH --job-name=aclmpi-gpu
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=4
#SBATCH --mem-per-cpu=3G
#SBATCH --time=02:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

source "${ACLMPI_JOBS:-jobs}/common.sh"
train "${OUT:-runs/job-$SLURM_JOB_ID}" "${1:-configs/default.yaml}" train.device=cuda "${@:2}"
