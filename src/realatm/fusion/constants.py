"""Constants used by several fusion modules.

Fusion's constants were tuned on clips simulated from training data. Pixels are at the working scale, and intensities
are normalized to about [0, 1].
"""

MIN_FRAME_SIZE = 32  # pixels; smaller frames are not fused
MIN_FRAME_COUNT = 3  # shorter shots are not fused
TRAJECTORY_LENGTH = 64  # frames of position history per cell
MOTION_UPDATE_INTERVAL = 4  # frames between updates of the motion posterior and the template's position
LIVE_LOOKAHEAD_FRAMES = 8  # the latency of a live stream
FILE_LOOKAHEAD_FRAMES = 24  # distinct frames; duplicates are not counted
MAX_LOOKAHEAD_BYTES = 360_000_000  # large frames get a shorter lookahead
MAX_DUPLICATES_PER_FRAME = 6  # queued frames per distinct frame of lookahead; bounds the length of the queue
WARM_UP_FRAME_COUNT = 9  # accumulated in reverse order before the first frame
PROBE_FRAME_COUNT = 9  # frames used to estimate the working geometry and to detect overlays
MIN_OVERLAY_FRAME_COUNT = 5  # needed to detect an overlay
MIN_WORKING_SIZE = 96  # pixels; downsampling stops here
DIFFERENTIAL_TILT_QUANTILE = 0.3  # over cells; low, because scene motion only increases differential tilt
STATIC_LOG_ODDS = 4.5  # prior log odds of the static motion model against each other model

# Gaussian sigmas, in pixels of the grid that they filter
COARSE_DENOISE_SIGMA = 0.7  # suppresses noise in a downsampled image
TEXTURE_SMOOTHING_SIGMA = 2.0  # averages gradient energy
NARROW_FEATHER_SIGMA = 0.5  # feathers the edge of a mask that must hardly grow
FEATHER_SIGMA = 1.0  # feathers the edge of other masks
NOISE_SIGMA = 1.0  # detail finer than this is treated as noise
