# Not in the paper: a U-Net for fused frames, sized for real time on two CPU cores.
_target_: realatm.networks.unet.UNetConfig
widths: [32, 64, 96]  # channels at 1/2, 1/4 and 1/8 resolution
blocks: [1, 2, 2]     # residual blocks per level, in both the encoder and the decoder
latent: 8             # channels of the latent c
