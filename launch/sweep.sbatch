#!/bin/bash
# What `sweeper submit` writes, to copy and edit: sbatch launch/sweep.sbatch SPEC
# If the nodes have no network, use `sweeper submit`, which first fetches the model and tokenises the data.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:2
#SBATCH --cpus-per-task=8
#SBATCH --time=12:00:00
#SBATCH --job-name=sweeper
#SBATCH --dependency=singleton
#SBATCH --output=sweeper-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --signal=B:USR1@300

# Load modules and activate your environment here.

sweeper run "$@" &
driver=$!
warned=no
terminated=no

# Slurm signals this script before the time limit, and the driver then has its trials checkpoint.
trap 'warned=yes; kill -USR1 $driver' USR1
trap 'terminated=yes; kill -TERM $driver' TERM
while kill -0 $driver 2>/dev/null; do wait $driver; done
wait $driver
status=$?

# scancel signals the trials too, and the driver may take that for pre-emption. A cancelled job must stay so.
if [ $terminated = yes ] && [ $warned = no ]; then exit $status; fi

if [ $status -eq 138 ]; then  # paused by SIGUSR1, with work left
  job=$SLURM_JOB_ID
  # One task of an array has the array's own id, which would requeue them all.
  if [ "$job" = "${SLURM_ARRAY_JOB_ID:-}" ]; then job+=_$SLURM_ARRAY_TASK_ID; fi
  exec scontrol requeue "$job"
fi
exit $status
