"""The decoupled dynamic filter (Zhou et al., CVPR 2021)."""

from realatm.networks.ddf.layer import DDF, Bottleneck
from realatm.networks.ddf.operator import apply_ddf, apply_ddf_shifted, apply_ddf_unfold, use_ddf_backend

__all__ = ["DDF", "Bottleneck", "apply_ddf", "apply_ddf_shifted", "apply_ddf_unfold", "use_ddf_backend"]
