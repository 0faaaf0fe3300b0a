# Multiple nodes with a shared file system, launched by SLURM or torchrun.
_target_: lightning.Trainer
accelerator: cuda
devices: 4
num_nodes: 2
strategy: ddp_find_unused_parameters_true
precision: 16-mixed
benchmark: true
log_every_n_steps: 20
