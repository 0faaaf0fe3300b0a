# Section 3.1 as it reads: paper.yaml with the three scales at 1, to ablate them. paper.yaml documents each key.
_target_: realatm.training.losses.LossWeights
adversarial: 1.0e-3      # λ1
reproduce_teacher: 0.5   # λ2
vae: 0.1                 # λ3
degradation: 0.2         # λ4
reproduce_student: 0.25  # λ5
perceptual_scale: 1.0
kl_scale: 1.0
degradation_scale: 1.0
balance: 0.0
structure: 0.0
dropout: 0.0
stretch: 1.0
identity: 0.0
distillation: 0.0
