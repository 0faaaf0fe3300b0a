"""Temporal fusion, which registers and averages frames to remove turbulent tilt.

``analysis`` splits a clip into shots and chooses each shot's working geometry. ``video`` accumulates a shot in a
running template and yields one fused frame per input frame, while ``motion`` separates scene and camera motion from
turbulence. ``stacking`` makes one still image instead. ``composition`` converts a result back to the input geometry.
"""
