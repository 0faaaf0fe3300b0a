# The paper's two Quadro RTX 8000s. Turing has fp16 but no bf16.
_target_: lightning.Trainer
accelerator: cuda
devices: 2
num_nodes: 1
strategy: ddp_find_unused_parameters_true
precision: 16-mixed
benchmark: true
log_every_n_steps: 20
