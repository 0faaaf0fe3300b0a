# Each [min, max] range is sampled uniformly per sample. A negative value disables the effect,
# so about a quarter of the samples have no camera degradation, as in the paper.
_target_: realatm.optics.camera.Camera
grey: 0.2              # fraction of samples converted to grayscale
hazy: 0.2              # fraction of samples with reduced contrast
blur: [0.0, 0.0]       # Gaussian defocus sigma, in pixels
noise: [-2.5, 4.0]     # sensor noise sigma, in 8-bit levels
sharpen: [-3.0, 2.0]   # unsharp-mask amount
radius: [0.8, 2.2]     # unsharp-mask sigma, in pixels
compressed: 0.15       # fraction of samples that are JPEG-compressed
quality: [60.0, 95.0]  # JPEG quality
