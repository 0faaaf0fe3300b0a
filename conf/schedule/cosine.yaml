# Section 3.1
_target_: realatm.training.schedule.CosineSchedule
epochs: 200
iterations: 1500           # per epoch
rate: 1.0e-4               # initial learning rate
final_rate: 5.0e-6         # learning rate at the end of the last epoch
warmup: 0                  # iterations of linear warmup
orthogonal: false          # whether optimizer=auto means orthogonal instead of adam
discriminator_factor: 1.0  # not in the paper: the discriminators' learning rate, as a multiple of the generator's
