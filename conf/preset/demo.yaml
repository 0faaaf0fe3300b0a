# @package _global_
# Two minutes on two CPU cores.
defaults:
  - override /generator: compact
  - override /discriminator: compact
data: {crop: 64, batch: 4, workers: 0, validation_pairs: 16, test_pairs: 16}
schedule: {epochs: 2, iterations: 350, rate: 2.0e-3, final_rate: 2.0e-5, warmup: 30}
perceptual: {patch: 28}
