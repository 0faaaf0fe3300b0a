# A teacher that has never seen noise learns to amplify it.
_target_: realatm.optics.camera.Camera
grey: 0.1
hazy: 0.2
blur: [0.0, 0.0]
noise: [0.0, 1.5]
sharpen: [0.0, 0.0]
radius: [1.2, 1.2]
compressed: 0.0
quality: [50.0, 95.0]
