# CSV and TensorBoard, which needs the tensorboard extra.
wandb: null
tensorboard: true
