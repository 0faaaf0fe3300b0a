"""Simulation of atmospheric turbulence and of camera degradation."""
