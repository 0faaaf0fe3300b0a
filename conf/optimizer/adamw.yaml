# Not in the paper: Adam with decoupled weight decay.
_target_: torch.optim.AdamW
weight_decay: 0.01
