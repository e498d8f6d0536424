#!/bin/bash
# A study as an array job: each task trains its part of the runs on one GPU. The array must count from 0 in steps of 1.
#   sbatch --array=0-7 examples/study.sbatch --config cifar100_lt --methods pc_erm erm --seeds 0 1 2 3 --output runs/study
# When all tasks have ended: ltood report runs/study
#SBATCH --job-name=ltood-study
#SBATCH --array=0-3
#SBATCH --ntasks=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@60
#SBATCH --open-mode=append

# A minute before the time limit, queue this task again. It then skips what is finished and resumes the rest.
# It ends its run first, because not every SLURM finds the processes that a script leaves behind.
trap 'kill $!; wait; scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"; exit' USR1

# In the background, because bash runs a trap only between foreground commands.
ltood compare "$@" --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT" &
wait $!
