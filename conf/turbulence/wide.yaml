# For clips: wider ranges of strength and tilt, with the global shift retained.
_target_: realatm.optics.simulator.Simulator
preset: p2s
strength: [0.3, 2.8]     # D/r0
remove_mean_tilt: false  # subtract the global shift, which a single frame cannot reveal
correlation: [0.0, 0.8]  # temporal correlation of consecutive frames
tilt_scale: [0.15, 1.3]  # extra gain on tilt only
kernels: 12              # size of the PSF basis
span: 0.075              # object-plane pixel size, in aperture diameters
