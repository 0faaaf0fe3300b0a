# Two devices of the available accelerator type.
_target_: lightning.Trainer
accelerator: auto
devices: 2
num_nodes: 1
strategy: ddp_find_unused_parameters_true  # each optimizer's step leaves the other's parameters unused
precision: 32-true
benchmark: true
log_every_n_steps: 20
