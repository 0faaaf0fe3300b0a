"""Constants that registration shares with fusion."""

CELL_SIZE = 4  # pixels; motion is tracked per cell
MAX_CONTRAST_RATIO = 2.5  # of the intensity standard deviations of consecutive frames of a shot
REGISTRATION_INPUT_STD = 0.2  # intensity; images of arbitrary contrast are scaled to this before registration

# Gaussian sigmas, in pixels of the grid that they filter
DENOISE_SIGMA = 0.8  # suppresses per-pixel noise
ANTIALIAS_SIGMA = 0.6  # applied after downsampling
STRUCTURE_SIGMA = 1.5  # keeps the structure that turbulence and noise hardly change
HIGHPASS_SIGMA = 4.0  # of the low-pass image that is subtracted to isolate detail
WIDE_SMOOTHING_SIGMA = 3.0  # averages noise, illumination and correlation, and fills gaps
