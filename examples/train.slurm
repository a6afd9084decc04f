#!/bin/bash
# Trains until the run is finished, through time limits and pre-emption:
#
#     sbatch examples/train.slurm /shared/runs/first --config run.yaml [KEY=VALUE ...]
#
# The run's folder must be on a file system that all nodes share. The number of nodes may differ
# from one launch to the next.
#
#SBATCH --job-name=taskdata
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

set -u
run_dir=${1:?usage: sbatch train.slurm RUN_DIR [--config FILE] [KEY=VALUE ...]}
shift
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# Slurm sends USR1 to this script five minutes before the time limit, and TERM on pre-emption.
# srun passes USR1 to each torchrun, which passes it to its ranks: they save and exit.
# After TERM, Slurm decides: it requeues a pre-empted job, and not a cancelled one.
out_of_time=false
terminated=false
trap 'out_of_time=true; kill -USR1 "$step"' USR1
trap 'terminated=true' TERM

srun --kill-on-bad-exit=0 torchrun \
    --nnodes "$SLURM_NNODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:${RDZV_PORT:-29400}" \
    --rdzv-id "$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}" \
    --signals-to-handle SIGTERM,SIGINT,SIGUSR1 --shutdown-timeout 280 \
    -m taskdata.train "$@" "checkpoint.save_dir=$run_dir" &
step=$!

# A trap ends `wait` early, so wait again until the step is really over.
while :; do
    wait "$step"
    status=$?
    kill -0 "$step" 2>/dev/null || break
done

# A run that exits 0 unfinished has stopped by itself, as for optimization.stop_time_hours.
if [ ! -e "$run_dir/finished" ] && ! $terminated && { $out_of_time || [ "$status" = 0 ]; }; then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
