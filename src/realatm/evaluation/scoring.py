"""Scores the raw input, a noise control, each model and each external result on each scene of a dataset."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from realatm.data.layouts import Case
from realatm.errors import InputError
from realatm.evaluation.thumbnails import Thumbnails, find_most_detailed_pixel, render_thumbnails
from realatm.media.frame import to_float
from realatm.media.sources import Source
from realatm.metrics.fidelity import align_to_reference, compute_psnr, compute_ssim
from realatm.metrics.frame_sampling import select_evenly_spaced_indices
from realatm.metrics.iqa import DEFAULT_METRICS, MIN_IMAGE_SIZE, describe_failure, load_metrics
from realatm.metrics.jitter import compute_jitter
from realatm.metrics.no_reference import compute_added_noise, compute_color_drift
from realatm.metrics.noise_control import NOISE_CONTROL, RAW_INPUT, add_control_noise
from realatm.restoration.restorer import Restorer
from realatm.restoration.verification import compute_split_half_consistency
from realatm.tensors import as_batch
from realatm.training.perceptual import PerceptualLoss

MAX_STATIC_DRIFT_FRACTION = 0.1
"""A static scene drifts by at most this fraction of the frame's shorter dimension."""
MIN_STATIC_AGREEMENT = 0.7
"""A static scene's unsharpened half stacks have at least this split-half agreement."""
Clip = list[np.ndarray]
"""Frames of shape ``(H, W, C)``."""


class MetricColumn(NamedTuple):
    """A metric's display name, the arrow that points toward better values, and its number of decimal digits."""

    name: str
    arrow: str
    decimals: int

    @property
    def heading(self) -> str:
        return f"{self.name} {self.arrow}".strip()


FULL_REFERENCE_COLUMNS = {
    "psnr": MetricColumn("PSNR", "↑", 2),
    "ssim": MetricColumn("SSIM", "↑", 3),
    "vgg": MetricColumn("VGG", "↓", 3),
}
NO_REFERENCE_COLUMNS = {
    "added_noise": MetricColumn("Added noise", "", 2),
    "colour_drift": MetricColumn("Colour drift", "", 2),
    "wobble": MetricColumn("Wobble", "↓", 2),  # temporal jitter, in pixels
    "agreement": MetricColumn("Halves agree", "↑", 2),  # split-half consistency
}


@dataclass
class SceneResult:
    """The evaluation of one scene. ``scores`` and ``thumbnails`` are by method label, and ``notes`` are warnings."""

    name: str
    ground_truth_thumbnails: Thumbnails | None
    scores: dict[str, dict[str, float]] = field(default_factory=dict)
    thumbnails: dict[str, Thumbnails] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def convert_to_tensor(pixels: np.ndarray) -> Tensor:
    """Return ``pixels``, ``(H, W, C)``, as a float RGB tensor ``(1, 3, H, W)`` in [0, 1]."""
    return as_batch(to_float(pixels))


def read_first_frames(source: Source, max_frame_count: int) -> Clip:
    """Return the pixels of the first ``max_frame_count`` frames of ``source``, in their stored dtype."""
    return [frame.pixels for frame in islice(source.read_frames(), max_frame_count)]


def _get_frame_tensor(clip: Clip, index: int) -> Tensor:
    """Return frame ``index`` as ``(1, 3, H, W)`` in [0, 1]. A one-frame ``clip`` gives that frame for every index."""
    return convert_to_tensor(clip[min(index, len(clip) - 1)])


def compute_split_half_agreements(input_clip: Clip, restorers: dict[str, Restorer]) -> dict[str, float]:
    """Return the split-half agreement of the unsharpened stack and of each temporal model's still, by label.

    The result is empty if no restorer is temporal, or if ``input_clip`` does not show a static scene.
    """
    if not (temporal_restorers := {label: restorer for label, restorer in restorers.items() if restorer.temporal}):
        return {}
    first_restorer = next(iter(temporal_restorers.values()))
    try:
        with first_restorer.open_stacker(input_clip) as stacker:
            if stacker.drift > MAX_STATIC_DRIFT_FRACTION * min(input_clip[0].shape[:2]):
                return {}
            half_stacks = stacker.stack_halves()
    except InputError:  # the clip is too short, or contains a shot boundary
        return {}
    baseline = compute_split_half_consistency(half_stacks, first_restorer.postprocessor, sharpen=False).agreement
    if baseline < MIN_STATIC_AGREEMENT:
        return {}
    return {RAW_INPUT: baseline} | {
        label: compute_split_half_consistency(half_stacks, restorer.postprocessor, sharpen=True).agreement
        for label, restorer in temporal_restorers.items()
    }


class Scorer:
    """Restores each clip with each model, and averages image quality metrics over sampled frames.

    Args:
        max_frame_count: The number of frames to restore from the start of each clip.
        sample_count: The number of evenly spaced frames to score.
        alignment_mode: When to fit shift, gain and offset to the ground truth: ``always``, ``never``, or ``auto``
            for the cases that need alignment.
        brisque_weights_path: A local copy of BRISQUE's weights, which pyiqa otherwise downloads.
        include_vgg: Whether to compute the VGG distance to the ground truth.
        metric_names: The pyiqa metrics to compute in addition to the defaults.
    """

    def __init__(
        self,
        max_frame_count: int = 64,
        sample_count: int = 4,
        alignment_mode: str = "auto",
        brisque_weights_path: Path | None = None,
        include_vgg: bool = False,
        metric_names: Sequence[str] = (),
    ) -> None:
        self.max_frame_count, self.sample_count, self.alignment_mode = max_frame_count, sample_count, alignment_mode
        self.metrics, self.notes = load_metrics(metric_names, brisque_weights_path)
        self.perceptual_loss = PerceptualLoss() if include_vgg else None
        pyiqa_columns = {
            name: MetricColumn(
                metric.heading, "↓" if metric.lower_is_better else "↑", 1 if name in DEFAULT_METRICS else 3
            )
            for name, metric in self.metrics.items()
        }
        self.columns = FULL_REFERENCE_COLUMNS | pyiqa_columns | NO_REFERENCE_COLUMNS

    def _read_matching_clip(self, case: Case, input_clip: Clip, source: Source, description: str) -> Clip:
        """Return a ground truth or an external result, which ``description`` names in error messages.

        ``source`` must have the frame size of ``input_clip``, and either one frame or as many as ``input_clip``.
        """
        clip = read_first_frames(source, self.max_frame_count)
        has_same_size = all(frame.shape[:2] == input_clip[0].shape[:2] for frame in clip)
        if has_same_size and len(clip) in (1, len(input_clip)):
            return clip
        expected, actual = (
            f"{len(frames)} frames of {frames[-1].shape[1]}x{frames[-1].shape[0]}" for frames in (input_clip, clip)
        )
        remedy = "use the same size and frame count"
        if has_same_size:
            remedy += f", or pass --frames {min(len(input_clip), len(clip))} if both start at the same frame"
        raise InputError(f"{case.name} has {expected} but {description} has {actual}; {remedy}")

    @torch.inference_mode()
    def _score_frame(
        self, x_hat: Tensor, y: Tensor, x: Tensor | None, should_align: bool, notes: list[str]
    ) -> dict[str, float]:
        """Return the scores, by metric name, of output ``x_hat`` for input ``y`` and ground truth ``x``.

        Each image is ``(1, 3, H, W)`` in [0, 1]. With ``should_align``, shift, gain and offset are fitted to ``x``.
        A metric that fails scores NaN. A message for each failed or skipped metric is appended to ``notes``.
        """
        scores: dict[str, Tensor | float] = {
            "added_noise": compute_added_noise(x_hat, y),
            "colour_drift": compute_color_drift(x_hat, y),
        }
        image_pair = None
        if x is not None:
            image_pair = align_to_reference(x_hat, x) if should_align else (x_hat, x)
            scores |= {"psnr": compute_psnr(*image_pair), "ssim": compute_ssim(*image_pair)}
            if self.perceptual_loss:
                scores["vgg"] = self.perceptual_loss(*image_pair)
        for name, metric in self.metrics.items():
            try:
                if not metric.is_full_reference:
                    scores[name] = metric(x_hat)
                elif image_pair:
                    scores[name] = metric(*image_pair)
                else:
                    notes.append(f"{metric.heading} requires a ground truth.")
            except Exception as error:  # many pyiqa metrics reject small images, with various exception types
                notes.append(f"{metric.heading} failed ({describe_failure(error)}).")
                scores[name] = np.nan
        return {name: float(value) for name, value in scores.items()}

    def _score_clip(
        self, clip: Clip, input_clip: Clip, ground_truth: Clip | None, should_align: bool, notes: list[str]
    ) -> dict[str, float]:
        """Return the mean scores of the output ``clip`` over the sampled frames, by metric name.

        Non-finite means, such as the BRISQUE of a constant frame, are omitted. ``should_align`` and ``notes`` are
        passed to :meth:`_score_frame`.
        """
        indices = select_evenly_spaced_indices(len(input_clip), self.sample_count)
        frame_scores = []
        for index in indices:
            x_hat, y = _get_frame_tensor(clip, index), _get_frame_tensor(input_clip, index)
            x = _get_frame_tensor(ground_truth, index) if ground_truth else None
            frame_scores.append(self._score_frame(x_hat, y, x, should_align, notes))
        means = {name: float(np.mean([scores[name] for scores in frame_scores])) for name in frame_scores[0]}
        if interior_indices := [index for index in indices if 0 < index < len(clip) - 1]:
            jitters = [compute_jitter(*map(to_float, clip[index - 1 : index + 2])) for index in interior_indices]
            means["wobble"] = float(np.mean(jitters))
        return {name: value for name, value in means.items() if np.isfinite(value)}

    def _generate_outputs(
        self, case: Case, input_clip: Clip, restorers: dict[str, Restorer], external_sources: dict[str, Source]
    ) -> Iterator[tuple[str, Clip]]:
        """Yield ``(label, clip)`` for the raw input, the noise control, each restorer and each external result."""
        rng = np.random.default_rng(0)
        yield RAW_INPUT, input_clip
        yield NOISE_CONTROL, [add_control_noise(frame, rng) for frame in input_clip]
        for label, restorer in restorers.items():
            yield label, list(restorer.stream(input_clip, prefetch=True, live=False))
        for label, source in external_sources.items():
            yield label, self._read_matching_clip(case, input_clip, source, f"{label}'s result")

    def _score_case(
        self, case: Case, restorers: dict[str, Restorer], external_sources: dict[str, Source]
    ) -> SceneResult:
        """Return each method's scores and thumbnails. Split-half agreement is scored only without a ground truth."""
        input_clip = read_first_frames(case.source, self.max_frame_count)
        if min(input_clip[0].shape[:2]) < MIN_IMAGE_SIZE or len({frame.shape[:2] for frame in input_clip}) > 1:
            raise InputError(
                f"scene {case.name} must have a constant frame size of at least {MIN_IMAGE_SIZE}x{MIN_IMAGE_SIZE} "
                f"pixels, but has (height, width) {sorted({frame.shape[:2] for frame in input_clip})}; "
                "move it out of the dataset"
            )
        ground_truth = None
        if case.ground_truth:
            ground_truth = self._read_matching_clip(case, input_clip, case.ground_truth, "its ground truth")
        should_align = self.alignment_mode == "always" or (self.alignment_mode == "auto" and case.needs_alignment)
        reference_clip = ground_truth or input_clip
        crop_center = find_most_detailed_pixel(reference_clip[len(reference_clip) // 2])
        result = SceneResult(case.name, render_thumbnails(ground_truth, crop_center) if ground_truth else None)
        for label, clip in self._generate_outputs(case, input_clip, restorers, external_sources):
            result.scores[label] = self._score_clip(clip, input_clip, ground_truth, should_align, result.notes)
            if label != NOISE_CONTROL:
                result.thumbnails[label] = render_thumbnails(clip, crop_center)
        if not ground_truth:
            for label, agreement in compute_split_half_agreements(input_clip, restorers).items():
                result.scores[label]["agreement"] = agreement
        for label, source in external_sources.items():
            if source.is_clip and source.info.frame_count != case.source.info.frame_count:
                result.notes.append(f"{label}'s result has another frame count; it is assumed to start at frame 0.")
        result.notes = list(dict.fromkeys(result.notes))
        return result

    def score_cases(
        self, cases: list[Case], restorers: dict[str, Restorer], external_results: dict[str, dict[str, Source]]
    ) -> Iterator[SceneResult]:
        """Yield the result of each case. ``external_results`` contains outputs by method label, then by case name."""
        for case in tqdm(cases, "scoring", unit="clip"):
            external_sources = {
                label: sources[case.name] for label, sources in external_results.items() if case.name in sources
            }
            yield self._score_case(case, restorers, external_sources)
