# A custom torch.nn.Module. Pass its constructor's arguments as +generator.NAME=VALUE.
_target_: ???
