"""The public name of :func:`realatm.fusion.video.pipeline.generate_conditioned_frames`."""

from realatm.fusion.video.pipeline import generate_conditioned_frames as fuse

__all__ = ["fuse"]
