# A custom torch.nn.Module that maps images to logits. Pass its constructor's arguments as +discriminator.NAME=VALUE.
_target_: ???
