defaults:
  - _self_
  - generator: paper
  - discriminator: paper
  - loss: paper
  - extra_losses: null
  - optimizer: auto
  - schedule: cosine
  - data: paper
  - turbulence: p2s
  - camera: perfect
  - trainer: auto
  - logger: offline
  - callbacks: null
  - experiment: realatm
  - preset: null

name: ???              # set by the experiment; W&B groups runs by it
student: ???           # whether the generator is also trained on real data
seed: 0
init: null             # initial weights: a model file, a run directory or a shipped model's name
init_share: 0.0        # blend weight, from 0 to 1, of the initial generator's weights in the final model
out: runs/${name}/${oc.env:REALATM_STAMP,run}  # output directory; a run in it is resumed, or extended by a larger schedule.epochs
checkpoint_every: 200  # checkpoint interval, in iterations
keep_every: null       # interval between the files in models/, in epochs; null writes about ten
best_by: val/ssim      # the validation score that selects best.safetensors, such as real/piqe; min:KEY or max:KEY for your own
graphs: true           # replay each step as a CUDA graph; applies only on one GPU without fp16
gradient_clip: null    # not in the paper: maximum L2 norm of each optimizer's gradient; null disables clipping
extra_losses: {}       # added loss terms, by name; see docs/networks.md
callbacks: {}          # added Lightning callbacks, by name

discriminator_optimizer:  # `optimizer` updates the generator and the R-Net
  _target_: torch.optim.Adam

validation:            # BRISQUE and PIQE of held-out real footage, which need the iqa extra
  frames: 16           # frames to score at each validation; 0 disables these scores
  size: 384            # maximum height and width of the center crop that is scored, in pixels
  brisque: null        # path of brisque_svm_weights.pth; null lets pyiqa download it

perceptual:
  _target_: realatm.training.perceptual.PerceptualLoss
  layers: [3, 4]       # conv2_1 and conv2_2
  weights: null        # VGG-16 safetensors file or directory; null uses the shipped layers 1 to 4, or downloads more
  patch: null          # restrict the loss to a center crop of this size, in pixels

reproducer:            # the R-Net
  _target_: realatm.networks.reproduce_net.ReproduceNet
  width: 16            # hidden channels
  sigmas: [0.7, 1.4, 2.8]  # of the Gaussian blurs that it mixes, in pixels
  informed: false      # not in the paper: condition it on the degradation maps, and train it only on ground truth

distillation:          # the student's targets, generated only if loss.distillation is nonzero
  _target_: realatm.data.distillation.Distillation
  model: video         # the temporal model that restores each real clip
  count: 2000          # number of clips in the clip cache
  frames: 40           # maximum clip length, in frames
  margin: 80           # clip size minus crop size, in pixels

hydra:
  run:
    dir: ${out}
  sweep:
    dir: ${out}
    subdir: ${hydra.job.num}
  output_subdir: null
  job:
    name: train
  job_logging:
    handlers:
      file: {delay: true}  # a rejected config leaves no train.log
    formatters:
      simple:
        format: "%(message)s"
    loggers:
      httpx: {level: WARNING}
      httpx2: {level: WARNING}
  help:
    header: Trains Real-ATM.
    footer: "Example: realatm-train experiment=realatm preset=cpu data.clean=photos data.real=footage"
