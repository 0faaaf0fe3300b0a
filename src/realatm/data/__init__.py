"""Training data: dataset layouts, frame access, caches, and the samplers of the synthetic and real domains."""
