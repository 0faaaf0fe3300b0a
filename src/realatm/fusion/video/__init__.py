"""Recursive fusion that yields one frame for each input frame."""
