"""Separation of scene and camera motion from turbulence.

Shapes use ``B`` for the batch size, and ``h`` and ``w`` for the size of a grid of cells. A *series* is a set of
trajectories in the layout ``(B, h, w, 2, frame_count)``: x and y in pixels, newest frame first. *Acceleration* is the
second difference of a trajectory at a given lag in frames. *Tilt* is the displacement that turbulence causes.
"""
