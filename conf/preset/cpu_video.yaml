# @package _global_
# Trains the video model's teacher only, on two CPU cores in about five minutes.
defaults:
  - override /experiment: video
  - override /discriminator: compact
student: false
loss: {adversarial: 0}
data: {crop: 96, batch: 4, workers: 0, validation_pairs: 48, test_pairs: 48}
schedule: {epochs: 3, iterations: 500, rate: 2.0e-3, final_rate: 1.0e-5, warmup: 100}
perceptual: {patch: 24}
clips: {count: 240, reuse: 0}
