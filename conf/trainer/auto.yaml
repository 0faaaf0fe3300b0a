# One device: a GPU if available, otherwise the CPU.
_target_: lightning.Trainer
accelerator: auto
devices: 1
num_nodes: 1
strategy: auto
precision: 32-true
benchmark: true
log_every_n_steps: 20
