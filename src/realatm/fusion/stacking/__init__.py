"""Fusion of all frames of a static scene into one image."""
