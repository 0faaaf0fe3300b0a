"""Lightning callbacks: checkpoints, progress and validation reports."""
