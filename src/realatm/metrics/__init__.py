"""Full-reference, no-reference and temporal image quality metrics."""
