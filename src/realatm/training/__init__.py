"""Teacher-student training: the losses, the LightningModule, its callbacks and the run directory."""
