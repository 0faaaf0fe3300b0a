# Not in the paper: validates, tests and saves an exponential moving average of the weights.
ema:
  _target_: realatm.training.averaging.ExponentialMovingAverage
  decay: 0.999  # per iteration; the average spans about 1 / (1 - decay) iterations
