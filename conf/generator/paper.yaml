# Section 3.1 specifies the layers but not their widths.
_target_: realatm.networks.generator.GeneratorConfig
encoder: 32      # encoder channels
decoder: 32      # decoder channels
latent: 4        # channels of the latent c
trunk: 64        # channels between DDF blocks
tail: 64         # channels between the last two convolutions
blocks: 8        # number of DDF blocks
stride: 1        # 2 runs the DDF network on the 2x2 pixel unshuffle
temporal: false  # whether the input is a fused frame with its conditioning maps
