wandb: null
tensorboard: false
