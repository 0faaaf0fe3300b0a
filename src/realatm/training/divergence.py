"""The error that ends a run whose losses or weights are no longer finite."""

from realatm.errors import InputError


class DivergenceError(InputError):
    """A loss term or a parameter is NaN or infinite.

    Raise it on every rank at the same iteration: the ranks then continue together with the next job of a sweep.
    """
