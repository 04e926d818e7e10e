#!/bin/bash
# Pretrains for as many allocations as it takes. Its arguments are those of crl pretrain:
#
#   sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 --cpus-per-task 8 --time 4:00:00 \
#       examples/pretrain.sbatch --data photos/ --out runs/a
#
#SBATCH --job-name crl
#SBATCH --requeue
#SBATCH --open-mode append
#SBATCH --signal USR1@120

export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1} # some versions of srun do not inherit it
srun crl pretrain "$@"
status=$?

# 138 means that the warning came and the run is saved. After pre-emption, Slurm requeues by itself.
if [ $status -eq 138 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
