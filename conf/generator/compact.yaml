# The paper's layers on a 2x2 pixel unshuffle: the shipped single-frame models, which run in real time on a CPU.
_target_: realatm.networks.generator.GeneratorConfig
encoder: 24      # encoder channels
decoder: 8       # decoder channels
latent: 8        # channels of the latent c
trunk: 64        # channels between DDF blocks
tail: 32         # channels between the last two convolutions
blocks: 8        # number of DDF blocks
stride: 2        # 2 runs the DDF network on the 2x2 pixel unshuffle
temporal: false  # whether the input is a fused frame with its conditioning maps
