# Each [min, max] range is sampled uniformly per sample. A negative value disables the effect.
_target_: realatm.optics.camera.Camera
grey: 0.35             # fraction of samples converted to grayscale
hazy: 0.45             # fraction of samples with reduced contrast
blur: [-1.0, 1.0]      # Gaussian defocus sigma, in pixels
noise: [-0.5, 4.0]     # sensor noise sigma, in 8-bit levels
sharpen: [-1.2, 1.8]   # unsharp-mask amount
radius: [0.8, 2.2]     # unsharp-mask sigma, in pixels
compressed: 0.1        # fraction of samples that are JPEG-compressed
quality: [50.0, 95.0]  # JPEG quality
