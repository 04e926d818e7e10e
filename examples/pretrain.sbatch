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

most_restarts=${CRL_MAX_RESTARTS:-50}
out= previous=
for word; do
    [ "$previous" = --out ] && out=$word
    [[ $word == --out=* ]] && out=${word#--out=}
    previous=$word
done

# Changes whenever training or the final scoring has saved something.
saved_work() {
    stat --format '%n %i %y' -- "$out"/last.ckpt "$out"/.scoring/*/* 2> /dev/null
}

export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1} # some versions of srun do not inherit it
before=$(saved_work)
srun crl pretrain "$@"
status=$?

# 138 means that the warning came. After pre-emption, Slurm requeues by itself.
if [ $status -eq 138 ]; then
    if [ -n "$out" ] && [ "$(saved_work)" = "$before" ]; then
        echo "Not requeued: nothing was saved in this allocation. Ask for more --time." >&2
    elif [ "${SLURM_RESTART_COUNT:-0}" -ge "$most_restarts" ]; then
        echo "Not requeued after $most_restarts restarts. Submit the job again to resume." >&2
    else
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit $status
