_target_: realatm.networks.discriminator.DiscriminatorPair
width: 8
share: true
emphasis: 0
