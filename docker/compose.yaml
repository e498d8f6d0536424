# From the project's root, after `mkdir -p data runs`:
#   docker compose -f docker/compose.yaml run --rm gpu train --config cifar100_lt --output runs/a
x-common: &common
  init: true  # so that SIGTERM stops the job
  shm_size: 16gb  # the loader's workers and NCCL pass tensors through it
  environment:  # from the shell at run time; never in the image
    - WANDB_API_KEY
    - WANDB_ENTITY
    - WANDB_PROJECT
    - WANDB_MODE
  volumes:
    - ${LTOOD_DATA:-../data}:/work/data:ro
    - ${LTOOD_RUNS:-../runs}:/work/runs
    - cache:/home/ltood/.cache

x-user: &user
  UID: ${LTOOD_UID:-1000}
  GID: ${LTOOD_GID:-1000}

services:
  gpu:
    <<: *common
    image: ltood
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: *user
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
  cpu:
    <<: *common
    image: ltood:cpu
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        <<: *user
        TORCH_INDEX: https://download.pytorch.org/whl/cpu

volumes:
  cache:
