# Adam, as in the paper, or optimizer=orthogonal where schedule.orthogonal is true.
# Set _target_ to use any torch.optim.Optimizer, and pass its arguments as +optimizer.NAME=VALUE.
_target_: null
