name: realatm
student: true
seed: 0
init: null
init_share: null
out: run
checkpoint_every: 200
keep_every: null
best_by: val/ssim
graphs: true
perceptual:
  _target_: realatm.training.perceptual.Perceptual
  layers:
  - 3
  - 4
  weights: null
  patch: null
reproducer:
  _target_: realatm.networks.reproducer.Reproducer
  width: 2
  sigmas:
  - 0.7
  - 1.4
  - 2.8
  informed: null
distillation:
  _target_: realatm.data.distillation.Distillation
  model: video
  count: 2000
  frames: 40
  margin: 80
generator:
  _target_: realatm.networks.generator.Architecture
  encoder: 4
  decoder: 2
  latent: 8
  trunk: 8
  tail: 4
  blocks: 1
  stride: 2
  temporal: false
discriminator:
  _target_: realatm.networks.discriminator.DiscriminatorPair
  width: 2
  share: true
  emphasis: 0
loss:
  _target_: realatm.training.losses.LossWeights
  adversarial: 0.001
  reproduce_teacher: 0.5
  vae: 0.1
  degradation: 0.2
  reproduce_student: 0.25
  perceptual_scale: 0.0002
  kl_scale: 2.0e-05
  degradation_scale: 0.005
  balance: 0.0
  structure: 0.0
  stretch: 1.0
  dropout: 0.0
  identity: null
  distillation: null
schedule:
  _target_: realatm.training.schedule.Cosine
  epochs: 3
  iterations: 3
  rate: 0.0001
  final_rate: 5.0e-06
  warmup: 0
  orthogonal: false
  discriminator_factor: null
data:
  _target_: realatm.data.module.DataSettings
  clean: clean
  pairs: null
  real: real
  test: null
  drawn: null
  crop: 32
  batch: 2
  workers: 0
  resident: false
  validation_share: 0.1
  validation_pairs: 2
  test_pairs: 2
  split_seed: 0
  video_megabytes: 1024
turbulence:
  _target_: realatm.optics.simulator.Simulator
  preset: p2s
  strength:
  - 0.5
  - 2.0
  remove_mean_tilt: true
  correlation:
  - 0.0
  - 0.8
  tilt_scale:
  - 1.0
  - 1.0
  kernels: 16
  span: 0.075
camera:
  _target_: realatm.optics.camera.Camera
  grey: 0.0
  hazy: 0.0
  blur:
  - 0.0
  - 0.0
  noise:
  - 0.0
  - 0.0
  sharpen:
  - 0.0
  - 0.0
  radius:
  - 1.2
  - 1.2
  compressed: 0.0
  quality:
  - 50.0
  - 95.0
trainer:
  _target_: lightning.Trainer
  accelerator: cpu
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32-true
  benchmark: true
  log_every_n_steps: 1
logger:
  wandb: null
  tensorboard: false
