# @package _global_
# The recipe of the shipped realatm and, with experiment=synatm, of the shipped synatm: the same steps and crops.
# Both are fine-tuned from release 0.2.0's synatm, which `make models` passes as init=.
defaults:
  - override /experiment: distilled
  - override /generator: compact
  - override /discriminator: compact
  - override /loss: fidelity
  - override /camera: mixed
seed: 1
discriminator: {emphasis: 32}
reproducer: {sigmas: [0.55, 1.2, 2.5]}
loss: {adversarial: 0, reproduce_teacher: 0.02, structure: 5.0e-3, dropout: 0.04, identity: 0.15}
distillation: {count: 260, frames: 32, margin: 64}
data: {drawn: 0.12, crop: 80, batch: 6, workers: 0, validation_share: 0.05, validation_pairs: 48, test_pairs: 64}
schedule: {epochs: 4, iterations: 1000, rate: 1.2e-3, final_rate: 5.0e-6, warmup: 30, orthogonal: true}
perceptual: {patch: 28}
trainer: {precision: bf16-mixed}
