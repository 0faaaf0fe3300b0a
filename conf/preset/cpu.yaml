# @package _global_
# About ten minutes on two CPU cores: smaller networks and crops, and fewer iterations at a higher learning rate.
defaults:
  - override /generator: compact
  - override /discriminator: compact
data: {crop: 80, batch: 6, workers: 0, validation_pairs: 64, test_pairs: 256}
schedule: {epochs: 4, iterations: 500, rate: 2.0e-3, final_rate: 2.0e-5, warmup: 100}
perceptual: {patch: 28}
