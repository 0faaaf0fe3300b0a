# Uploads scores and preview images, which contain crops of your data, to W&B.
wandb:
  project: realatm
  group: ${name}
  offline: false
tensorboard: false
