# No camera degradation: the paper simulates only turbulence.
_target_: realatm.optics.camera.Camera
grey: 0.0              # fraction of samples converted to grayscale
hazy: 0.0              # fraction of samples with reduced contrast
blur: [0.0, 0.0]       # Gaussian defocus sigma, in pixels
noise: [0.0, 0.0]      # sensor noise sigma, in 8-bit levels
sharpen: [0.0, 0.0]    # unsharp-mask amount
radius: [1.2, 1.2]     # unsharp-mask sigma, in pixels
compressed: 0.0        # fraction of samples that are JPEG-compressed
quality: [50.0, 95.0]  # JPEG quality
