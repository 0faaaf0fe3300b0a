"""A public import path. The implementation is in :mod:`realatm.fusion`."""
