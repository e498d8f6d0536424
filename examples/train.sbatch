#!/bin/bash
# sbatch examples/train.sbatch --config imagenet100_lt --data.root /data/imagenet --output runs/a
#SBATCH --job-name=ltood
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@60
#SBATCH --open-mode=append

# A minute before the time limit, queue the job again. The same command then resumes from its last checkpoint.
trap 'scontrol requeue "$SLURM_JOB_ID"; exit' USR1

# In the background, because bash runs a trap only between foreground commands.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" ltood train "$@" \
    --trainer.num_nodes "$SLURM_JOB_NUM_NODES" --trainer.devices "$SLURM_NTASKS_PER_NODE" &
wait $!
