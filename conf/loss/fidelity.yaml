# Not in the paper: weights the fidelity terms more, for short runs of small networks. paper.yaml documents each key.
_target_: realatm.training.losses.LossWeights
adversarial: 1.0e-4
reproduce_teacher: 0.5
vae: 0.02
degradation: 0.05
reproduce_student: 0.25
perceptual_scale: 2.0e-4
kl_scale: 2.0e-5
degradation_scale: 5.0e-3
balance: 0.7    # exponent of each sample's inverse-MSE weight
structure: 0.0  # weight of the SSIM contrast-structure term
stretch: 1.0    # maximum contrast gain before the fidelity terms
dropout: 0.0
identity: 0.0   # fraction of teacher samples left undegraded
distillation: 0.0
