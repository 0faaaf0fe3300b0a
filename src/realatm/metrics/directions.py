"""Whether a higher or a lower value of a logged score is better."""

import re

from realatm.errors import InputError

METRIC_SIGNS = {
    **dict.fromkeys(("psnr", "ssim", "latent_gain", "edge_gain"), 1),
    **dict.fromkeys(("vgg", "brisque", "piqe", "added_noise", "colour_drift"), -1),
}
"""Maps a metric name to 1 if a higher value is better, and to -1 if a lower value is better."""
DIRECTION_PREFIX_SIGNS = {"max": 1, "min": -1}
LOSS_KEY_PREFIXES = ("teacher/", "student/", "total/")


def parse_score_key(text: str) -> tuple[str, int]:
    """Return the logged key in ``text``, and 1 if a higher value is better or -1 if a lower one is.

    A ``min:`` or ``max:`` prefix sets the direction, and is required for a key that realatm does not log itself.

    Example:
        >>> parse_score_key("real/piqe"), parse_score_key("max:mine/accuracy")
        (('real/piqe', -1), ('mine/accuracy', 1))
    """
    prefix, _, key = text.partition(":")
    if prefix in DIRECTION_PREFIX_SIGNS and key:
        return key, DIRECTION_PREFIX_SIGNS[prefix]
    if text.startswith(LOSS_KEY_PREFIXES):
        return text, -1
    match = re.fullmatch(r"(?:val|test|real)/(?:input_|noise_)?(\w+)", text)
    if match and match[1] in METRIC_SIGNS:
        return text, METRIC_SIGNS[match[1]]
    raise InputError(
        f"the score {text!r} has no known direction; pass a key such as val/psnr or real/piqe, or min:KEY or max:KEY"
    )
