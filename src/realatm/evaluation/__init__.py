"""Model comparison: image quality scores, identification accuracy, sweep rankings and reports."""
