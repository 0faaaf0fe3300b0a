"""Selects the frames of a clip, or the scenes of a dataset, that are scored."""


def select_evenly_spaced_indices(length: int, count: int) -> list[int]:
    """Return the distinct center indices of ``count`` equal segments of ``range(length)``.

    Example:
        >>> select_evenly_spaced_indices(8, 2)
        [2, 6]
    """
    return sorted({length * (2 * segment + 1) // (2 * count) for segment in range(count)})
