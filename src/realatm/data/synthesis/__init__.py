"""Synthesis of training clips: clean scenes, their degradation, and their fusion."""
