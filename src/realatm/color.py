"""Color constants that ``media`` and ``imaging`` share. This module does not import PyTorch."""

import numpy as np

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
"""The weights of red, green and blue in luma (ITU-R BT.601)."""
