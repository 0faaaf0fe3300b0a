_target_: realatm.networks.discriminator.DiscriminatorPair
width: 32    # channels of the first layer
share: true  # weight sharing of layers 6 to 9 between the two discriminators
emphasis: 0  # gain of a high-pass filter on the input; 0 disables the filter
