_target_: realatm.optics.simulator.Simulator
preset: p2s
strength: [0.5, 2.0]    # D/r0
remove_mean_tilt: true  # one frame cannot reveal it
correlation: [0.0, 0.8]
tilt_scale: [1.0, 1.0]
kernels: 16
span: 0.075            # of one pixel at the object, in apertures
