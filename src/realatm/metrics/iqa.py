"""Image quality metrics from pyiqa: BRISQUE, PIQE, and those requested with ``--metric``."""

import contextlib
import io
import logging
import os
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor

from realatm.errors import InputError, require_extra
from realatm.metrics.safe_loading import REMOTE_CODE_MESSAGE, force_weights_only

MIN_IMAGE_SIZE = 32  # pixels; the minimum height and width of an image that is scored
DEFAULT_METRICS = ("brisque", "piqe")  # both improve with added noise, so reports always include ``added_noise``
BUILTIN_METRIC_NAMES = ("psnr", "ssim")  # pyiqa's versions get a prefix, to avoid a name collision
REMOTE_CODE_ARCHITECTURES = ("QAlign", "Compare2Score")  # rejected by name, before gigabytes are downloaded
DATASET_LEVEL_ARCHITECTURES = ("FID", "InceptionScore")


@dataclass(frozen=True)
class Metric:
    """A pyiqa metric.

    Args:
        heading: The title of the metric's column in a report.
        is_full_reference: Whether the metric needs the ground truth.
        model: The callable that ``pyiqa.create_metric`` returns.
    """

    heading: str
    lower_is_better: bool
    is_full_reference: bool
    model: Any

    def __call__(self, x_hat: Tensor, x: Tensor | None = None) -> float:
        """Return the score of ``x_hat`` ``(1, 3, H, W)``, which is clamped to [0, 1].

        A full-reference metric requires the ground truth ``x``, of the same shape.
        """
        with force_weights_only(), contextlib.redirect_stdout(io.StringIO()):  # some load weights on the first call
            return float(self.model(x_hat.clamp(0, 1), x))


def describe_failure(error: Exception) -> str:
    """Return a one-line description of the ``error`` that a metric raised."""
    if isinstance(error, pickle.UnpicklingError):
        return "its weights file contains non-tensor objects, which could execute code"
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _apply_hub_offline_mode() -> contextlib.AbstractContextManager[object]:
    """Return a context in which pyiqa, which downloads from the Hugging Face Hub, obeys ``HF_HUB_OFFLINE``."""
    if os.environ.get("HF_HUB_OFFLINE", "").upper() not in ("1", "ON", "YES", "TRUE"):
        return contextlib.nullcontext()
    return patch("pyiqa.utils.download_util.download_url_to_file", side_effect=OSError("HF_HUB_OFFLINE is set"))


def _create_metric(name: str, architecture: str, options: dict[str, str]) -> Metric:
    """Return pyiqa's metric ``name`` on the CPU, or raise ``InputError`` if its ``architecture`` is unsupported.

    ``architecture`` is the metric's class name in pyiqa, and ``options`` holds keyword arguments of
    ``pyiqa.create_metric``.
    """
    import pyiqa

    logging.getLogger("pyiqa").setLevel(logging.WARNING)  # it would inherit INFO from a training run
    if architecture in REMOTE_CODE_ARCHITECTURES:
        raise InputError(REMOTE_CODE_MESSAGE)
    if architecture in DATASET_LEVEL_ARCHITECTURES:
        raise InputError(f"{architecture} is defined for a dataset, not for a single image")
    with force_weights_only(), _apply_hub_offline_mode(), contextlib.redirect_stdout(io.StringIO()):
        model = pyiqa.create_metric(name, device="cpu", **options)
    heading = f"pyiqa's {name.upper()}" if name in BUILTIN_METRIC_NAMES else name.upper()
    return Metric(heading, model.lower_better, model.metric_mode == "FR", model)


def load_metrics(
    names: Sequence[str] = (), brisque_file: Path | None = None, brisque_option: str = "--brisque"
) -> tuple[dict[str, Metric], list[str]]:
    """Return the metrics that loaded, by report key, and one note for each metric that did not.

    Args:
        names: Case-insensitive pyiqa names to load in addition to ``DEFAULT_METRICS``.
        brisque_file: A local copy of BRISQUE's weights, which avoids their download.
        brisque_option: The option that sets ``brisque_file``, which a note suggests if the download fails.
    """
    if names:
        require_extra("pyiqa", "iqa")
    if find_spec("pyiqa") is None:
        return {}, ["BRISQUE and PIQE are skipped: install realatm with its [iqa] extra."]
    from pyiqa.default_model_configs import DEFAULT_CONFIGS

    canonical_names = {name.casefold(): name for name in DEFAULT_CONFIGS}
    for name in names:
        if name.casefold() not in canonical_names:
            (suggestion,) = get_close_matches(name.casefold(), canonical_names, 1, cutoff=0)
            raise InputError(f"pyiqa has no metric {name!r}; did you mean {suggestion}? `pyiqa -ls` lists all metrics")
    metrics, notes = {}, []
    for name in dict.fromkeys(canonical_names[name.casefold()] for name in (*DEFAULT_METRICS, *names)):
        options = {"pretrained_model_path": str(brisque_file)} if name == "brisque" and brisque_file else {}
        try:
            metric = _create_metric(name, DEFAULT_CONFIGS[name]["metric_opts"]["type"], options)
            metrics[f"pyiqa_{name}" if name in BUILTIN_METRIC_NAMES else name] = metric
        except Exception as error:  # downloading, unpickling and pyiqa itself raise unrelated exception types
            if options:
                raise InputError(
                    f"cannot load BRISQUE weights from {brisque_file}; pass pyiqa's brisque_svm_weights.pth"
                ) from error
            cause = (
                error if isinstance(error, InputError) else f"its weights failed to load ({describe_failure(error)})"
            )
            remedy = f" Pass its weights file to {brisque_option}." if name == "brisque" else ""
            notes.append(f"{name.upper()} is skipped: {cause}.{remedy}")
    return metrics, notes
