# The theoretical tilt and blur amplitudes, which are lower than those of P2S.
_target_: realatm.optics.simulator.Simulator
preset: physical
strength: [0.5, 2.0]     # D/r0
remove_mean_tilt: true   # subtract the global shift, which a single frame cannot reveal
correlation: [0.0, 0.8]  # temporal correlation of consecutive frames
tilt_scale: [1.0, 1.0]   # extra gain on tilt only
kernels: 16              # size of the PSF basis
span: 0.075              # object-plane pixel size, in aperture diameters
