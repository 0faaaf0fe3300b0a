"""The local web interface of ``realatm ui``. It requires the ``ui`` extra."""
