# One GPU of the Ampere generation or later.
_target_: lightning.Trainer
accelerator: cuda
devices: 1
num_nodes: 1
strategy: auto
precision: bf16-mixed
benchmark: true
log_every_n_steps: 100
