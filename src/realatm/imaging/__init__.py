"""The package's blur, warp, resize and morphology operators.

The operators exported here take ``(B, C, H, W)`` tensors. Those in :mod:`realatm.imaging.arrays` take NumPy arrays.
"""

from realatm.imaging.operators import (
    apply_box_filter,
    apply_median_filter,
    average_pool,
    blur_image,
    compute_gradients,
    compute_luma,
    convolve_separable,
    dilate_image,
    erode_image,
    pixel_shuffle,
    pixel_unshuffle,
    pool_gradient_products,
    resize_image,
    warp_by_flow,
)

__all__ = [
    "apply_box_filter",
    "apply_median_filter",
    "average_pool",
    "blur_image",
    "compute_gradients",
    "compute_luma",
    "convolve_separable",
    "dilate_image",
    "erode_image",
    "pixel_shuffle",
    "pixel_unshuffle",
    "pool_gradient_products",
    "resize_image",
    "warp_by_flow",
]
