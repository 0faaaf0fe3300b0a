"""Optical flow, flow fields, exposure matching and robust statistics."""
