"""Reads and writes video containers through FFmpeg, and reads SER files."""
