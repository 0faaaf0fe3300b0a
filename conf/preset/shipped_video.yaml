# @package _global_
# The recipe of the shipped video model. It is fine-tuned from an earlier one, which `make models` passes as init=.
defaults:
  - override /experiment: video
  - override /discriminator: compact
student: false
seed: 3
init_share: 0.15
loss: {adversarial: 0, reproduce_teacher: 0, reproduce_student: 0, perceptual_scale: 0, balance: 0.5, stretch: 3.0, structure: 1.0e-2}
data: {crop: 112, batch: 12, workers: 0, validation_share: 0.03, validation_pairs: 128, test_pairs: 64}
schedule: {epochs: 10, iterations: 1030, rate: 2.0e-4, final_rate: 2.0e-6, warmup: 100}
clips: {count: 2680, reuse: 22}
checkpoint_every: 1000
