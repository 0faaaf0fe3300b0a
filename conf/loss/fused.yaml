# For fused frames. The R-Net's Gaussians only approximate their blur, so its terms have low weights.
# paper.yaml documents each key.
_target_: realatm.training.losses.LossWeights
adversarial: 3.0e-5
reproduce_teacher: 0.02
vae: 0.02
degradation: 0.004
reproduce_student: 0.01
perceptual_scale: 1.0e-4
kl_scale: 2.0e-5
degradation_scale: 5.0e-3
balance: 0.7       # exponent of each sample's inverse-MSE weight
structure: 6.0e-3  # weight of the SSIM contrast-structure term
stretch: 6.0       # maximum contrast gain before the fidelity terms
dropout: 0.0
identity: 0.0      # fraction of teacher samples left undegraded
distillation: 0.0
