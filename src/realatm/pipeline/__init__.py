"""Jobs that read input files, process their frames and write output files.

A source is one image or one clip; user-facing messages call it a scene. ``restore`` lists the stages of a job: read,
analyze, fuse, sharpen, compose, write. ``conversion`` runs a job on every source of an input path, and ``preview`` runs
the same stages on a few frames.
"""
