#!/bin/bash
# Trains until the run is finished, through time limits and pre-emption:
#
#     sbatch examples/train.slurm /shared/runs/first --config run.yaml [KEY=VALUE ...]
#
# The run's folder must be on a file system that all nodes share. The number of nodes may differ
# from one launch to the next. Ask for one task for each GPU.
#
#SBATCH --job-name=taskdata
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

set -u
run_dir=${1:?usage: sbatch train.slurm RUN_DIR [--config FILE] [KEY=VALUE ...]}
shift

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=${RDZV_PORT:-29400} OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
# If the ranks cannot reach each other, name the network that joins the nodes:
# export GLOO_SOCKET_IFNAME=eth0 NCCL_SOCKET_IFNAME=eth0

# Slurm signals the ranks themselves: USR1 before the time limit, and TERM on pre-emption or scancel.
# They save and exit 0. torchrun is left out, since it would kill them 30 seconds into that.
# This script must outlast them, or srun would go with it.
trap : TERM
# Slurm 22.05 and 23.02 do not hand --cpus-per-task on to srun.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=1 bash -c '
    export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID
    exec taskdata-train "$@"' rank "$@" "checkpoint.save_dir=$run_dir"
status=$?

# A job that is no longer RUNNING was cancelled, or Slurm is requeuing it already.
job=$(scontrol show job "$SLURM_JOB_ID")
if [[ $job == *JobState=RUNNING* ]] && [[ $status != 0 || ! -e $run_dir/finished ]]; then
    # The ranks saved and stopped, or USR1 ended them before they had begun, or the job is in the
    # grace time of a pre-emption, where Slurm before 24.05 takes an exit for the end of the job.
    if [[ $status == 0 || $status == $((128 + $(kill -l USR1))) || $job == *PreemptTime=[0-9]* ]]; then
        exec scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$status"
