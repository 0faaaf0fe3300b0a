# CSV and offline W&B, which uploads nothing. `wandb sync RUN/wandb` uploads a run later.
wandb:
  project: realatm
  group: ${name}
  offline: true
tensorboard: false
