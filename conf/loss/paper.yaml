# Section 3.1
_target_: realatm.training.losses.LossWeights
adversarial: 1.0e-3        # λ1
reproduce_teacher: 0.5     # λ2
vae: 0.1                   # λ3
degradation: 0.2           # λ4
reproduce_student: 0.25    # λ5
# The paper does not specify these scales; docs/paper.md gives the reasons.
perceptual_scale: 2.0e-4   # weight of the perceptual term of Eq. 1
kl_scale: 2.0e-5           # multiplies λ3 for the KL term
degradation_scale: 5.0e-3  # multiplies λ4
balance: 0.0               # exponent of each sample's inverse-MSE weight; 0 is the paper's unweighted mean
structure: 0.0             # weight of the SSIM contrast-structure term, which is not in the paper
stretch: 1.0               # maximum contrast gain on a low-contrast sample before the fidelity terms; 1 disables it
dropout: 0.0               # fraction of samples in which the DDF network receives only c
identity: 0.0              # fraction of teacher samples left undegraded
distillation: 0.0          # weight of the student's Eq. 1 against its clip's fusion; see experiment=distilled
