# The comparison as a W&B sweep: `wandb sweep examples/sweep.yaml`, then `wandb agent ID` on each machine.
# Afterwards gather the folders, and run `ltood report runs/sweep`.
program: ltood
method: grid
project: ltood
metric: {name: les, goal: maximize}
parameters:
  methods:
    values: [pc_erm, erm, oe, pascl, pascl_no_oe, eat, eat_no_oe, cocl, cocl_no_oe, adaptod, adaptod_no_oe,
             patt, patt_no_oe, logitnorm, godin, rotmix, ldam_drw, mislas, glmc, bcl]
  vary:  # one budget a run, so that each method has a curve of cost against AUROC
    values: [trainer.max_epochs=50, trainer.max_epochs=200]
  seeds:
    values: [0, 1, 2]
command:
  - ${env}
  - ${program}
  - compare
  - --config=cifar100_lt
  - --data.aux=data/300K_random_images.npy
  - --output=runs/sweep
  - --no_report
  - ${args}
