"""Analysis of a clip before fusion: shots, letterbox, overlays and working resolution."""
