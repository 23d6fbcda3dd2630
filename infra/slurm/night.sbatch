#!/bin/bash
# One night of a jobs file, from a shell in which `orbit` is on the PATH:
#
#   sbatch infra/slurm/night.sbatch jobs.toml
#
# Flags of sbatch, before the script's name, override these. For GPUs, add --gpus-per-node.
#
#SBATCH --job-name=orbit
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=24G
#SBATCH --time=4:00:00
#
# A job outlives a lost node. One that is requeued resumes, and continues its log.
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append

# Some releases of srun do not inherit --cpus-per-task, and then pin a task to fewer CPUs.
exec srun --no-kill --cpus-per-task="$SLURM_CPUS_PER_TASK" orbit run "${@:-jobs.toml}"
