"""Self-distillation (not in the paper): the video model's restoration of a real clip is the target for its frames.

The target is warped into each frame's geometry by a smoothed optical flow, because low-frequency tilt cannot be
estimated from one frame. Moving regions get low confidence, because their target is barely sharper than the input.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from realatm.data.clip_cache import CLIP_CODE_PATHS, ClipCache, compute_cache_key
from realatm.data.crops import Batch, sample_random_crop
from realatm.data.scenes import SceneCollection
from realatm.errors import InputError
from realatm.fusion.analysis.working_geometry import estimate_normalization
from realatm.fusion.constants import LIVE_LOOKAHEAD_FRAMES
from realatm.fusion.video.batched import fuse_batch
from realatm.imaging import blur_image, compute_luma, erode_image
from realatm.media.frame import to_float
from realatm.networks.conditioning import FUSED_CHANNELS
from realatm.provenance import compute_sha256
from realatm.registration.flow_fields import warp_image
from realatm.registration.optical_flow import MaskedImage, register_images
from realatm.registration.robust_statistics import compute_cauchy_weight
from realatm.restoration.modelfile import locate_model
from realatm.restoration.restorer import Restorer
from realatm.tensors import as_batch

DISTILLATION_CODE_PATHS = (
    *CLIP_CODE_PATHS,
    "networks",
    "restoration",
    "metrics/jitter.py",
    "provenance.py",
    "run_format.py",
)
"""The source paths that distillation targets depend on, relative to the package."""
MIN_CLIP_FRAME_COUNT = 12
"""The minimum clip length for distillation. Fusion of fewer frames is barely sharper than a single input frame."""
MAX_STORED_FRAMES_PER_CLIP = 16
"""The maximum number of input and target pairs that are cached from one restored clip."""
INPUT_FUSION_FRAME_COUNTS = (1, 3, 4, 6)
"""The frame counts from which a temporal generator's input is fused. One is sampled per clip."""
VALIDATION_CLIP_FRACTION = 1 / 8
"""The number of validation clips, as a fraction of the number of training clips."""
CROP_CANDIDATE_COUNT = 3
"""The number of random crops of a clip, of which the most detailed is used. Long-range video often shows empty sky."""
FLOW_SMOOTHING_SIGMA = 7.0
"""The Gaussian sigma that smooths the optical flow from target to input, in pixels at half resolution."""
TEMPORAL_CHANGE_TOLERANCE = 0.3
"""The squared luma change of the target over 4 frames that halves its confidence, in units of the local variance."""
INPUT_MISMATCH_TOLERANCE = 3.0
"""The squared luma difference of target and input that halves the confidence, in units of the local variance."""
VARIANCE_FLOOR = 1e-4
"""Added to the scaled local luma variance, so that noise in uniform regions does not lower the confidence."""
SPLIT_BLOCK_FRAME_COUNT = 8
"""The number of consecutive frames that are held out together, because the turbulence of adjacent frames correlates."""
VALIDATION_BLOCK_INTERVAL = 4
"""One in this many blocks of ``SPLIT_BLOCK_FRAME_COUNT`` frames is held out for validation."""


def has_clips(scenes: SceneCollection) -> bool:
    """Return whether any of ``scenes`` has the ``MIN_CLIP_FRAME_COUNT`` frames that distillation requires."""
    return bool(_find_clip_scene_indices(scenes))


def _find_clip_scene_indices(scenes: SceneCollection) -> list[int]:
    """Return the indices of the scenes with at least ``MIN_CLIP_FRAME_COUNT`` frames."""
    return [index for index in range(len(scenes.sources)) if scenes.get_frame_count(index) >= MIN_CLIP_FRAME_COUNT]


@cache
def _load_restorer(model: str) -> Restorer:
    """Return a CPU restorer for the video model ``model``, cached per process."""
    restorer = Restorer.load(model, "cpu", stabilise="lock")
    if not restorer.temporal:
        raise InputError(f"distillation.model is {model}, which is a single-frame model; set it to a video model")
    return restorer


def _gather_frames(frames: Sequence[np.ndarray], indices: np.ndarray) -> Tensor:
    """Return ``frames`` at ``indices``, which are clamped to the valid range, as ``(len(indices), C, H, W)``.

    Each frame is float ``(H, W, C)`` in [0, 1].
    """
    return torch.cat([as_batch(frames[index]) for index in indices.clip(0, len(frames) - 1)]).contiguous()


def _compute_similarity(first_image: Tensor, second_image: Tensor, tolerance: float) -> Tensor:
    """Return the local similarity ``(B, 1, H, W)``, in (0, 1], of the band-pass luma of two ``(B, 3, H, W)`` batches.

    The similarity is 0.5 where the local mean squared difference is ``tolerance`` times the local variance of
    ``first_image``.
    """
    first_image, second_image = (blur_image(compute_luma(image), 1.5) for image in (first_image, second_image))
    difference = first_image - second_image
    difference -= blur_image(difference, 8.0)
    variance = blur_image((first_image - blur_image(first_image, 8.0)).square(), 4.0)
    return compute_cauchy_weight(blur_image(difference.square(), 4.0), tolerance * variance + VARIANCE_FLOOR)


def _compute_target(y: Tensor, restored_frames: Sequence[np.ndarray], indices: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return ``restored_frames`` at ``indices``, warped onto ``y``, and their per-pixel confidence in [0, 1].

    Each restored frame is ``(H, W, 3)``. The degraded frames ``y`` and the target are ``(len(indices), 3, H, W)``.
    All images have a nominal range of [0, 1]. The confidence is ``(len(indices), 1, H, W)``.
    """
    target = _gather_frames(restored_frames, indices)
    flow = register_images(
        MaskedImage.from_unmasked(compute_luma(y)),
        MaskedImage.from_unmasked(blur_image(compute_luma(target), 1.0)),
    )
    flow = blur_image(flow, FLOW_SMOOTHING_SIGMA)
    earlier_frames, later_frames = (_gather_frames(restored_frames, indices + offset) for offset in (-2, 2))
    temporal_similarity = _compute_similarity(earlier_frames, later_frames, TEMPORAL_CHANGE_TOLERANCE)
    target = warp_image(target, flow, "spline").clamp(0, 1)
    input_similarity = _compute_similarity(target, y, INPUT_MISMATCH_TOLERANCE)
    return target, erode_image(warp_image(temporal_similarity, flow, "linear") * input_similarity, 2)


def _unpack_distillation_samples(crops: Tensor, _: Tensor) -> Batch:
    """Return the channels of ``crops`` ``(B, C, H, W)`` as a batch.

    The keys are ``real`` (the generator's input, ``C - 4`` channels), ``target`` (3) and ``confidence`` (1).
    """
    real, target, confidence = crops.tensor_split([-4, -1], 1)
    return {"real": real, "target": target, "confidence": confidence}


@dataclass(frozen=True)
class Distillation:
    """Factory of the student's sampler. The fields are the keys of the ``distillation`` config section.

    Args:
        model: The name or path of the video model that produces the targets.
        count: The number of training clips in the cache.
        frames: The maximum number of frames that are restored per clip.
        margin: The clip size minus the crop size, in pixels.
        temporal: Whether the student takes fused frames. If so, its input is a fusion of only a few frames.
        split_by_time: Whether training and validation use different frames of the same scenes.
    """

    model: str
    count: int
    frames: int
    margin: int
    temporal: bool = False
    split_by_time: bool = False

    def __call__(self, scenes: SceneCollection, crop_size: int, stage: str) -> ClipCache:
        """Return the sampler of ``crop_size``-pixel crops for ``stage``, with clips made from ``scenes`` on demand."""
        if not has_clips(scenes):
            raise InputError(
                f"distillation needs clips of at least {MIN_CLIP_FRAME_COUNT} frames, but all {len(scenes.sources)} "
                "scenes in data.real are shorter; add a longer video"
            )
        settings = replace(self, model=compute_sha256(locate_model(self.model)), count=0), crop_size, stage
        cache_key = compute_cache_key(settings, scenes, DISTILLATION_CODE_PATHS)
        clip_count = self.count if stage == "train" else max(round(VALIDATION_CLIP_FRACTION * self.count), 4)
        generate_clips = partial(self.generate_clips, scenes, crop_size, stage)
        return ClipCache(generate_clips, _unpack_distillation_samples, scenes, cache_key, stage, crop_size, clip_count)

    def _select_frame_indices(self, source_indices: range, stage: str, rng: np.random.Generator) -> np.ndarray:
        """Return the indices, within a clip, of up to ``MAX_STORED_FRAMES_PER_CLIP`` random frames to cache.

        ``source_indices`` holds the clip's frame indices in its scene. With ``split_by_time``, only the frames that are
        assigned to ``stage`` are selected, unless the clip has no such frame.
        """
        indices = np.arange(len(source_indices))
        if self.split_by_time:
            is_held_out = np.array(source_indices) // SPLIT_BLOCK_FRAME_COUNT % VALIDATION_BLOCK_INTERVAL == 0
            stage_indices = indices[is_held_out == (stage != "train")]
            indices = stage_indices if len(stage_indices) else indices
        return rng.permutation(indices)[:MAX_STORED_FRAMES_PER_CLIP]

    def _sample_detailed_crop(self, frames: list[np.ndarray], size: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Return the one of ``CROP_CANDIDATE_COUNT`` random crops of ``frames`` with the highest vertical gradient.

        ``frames`` are ``(H, W, C)``, with the dtype and range of ``Frame.pixels``. Each result is ``(h, h, 3)`` in
        [0, 1], where ``h`` is at most ``size``.
        """
        size = min(size, max(*frames[0].shape[:2], size - self.margin))  # small frames are not padded for the margin
        crops = [sample_random_crop(frames, size, rng) for _ in range(CROP_CANDIDATE_COUNT)]
        best_crop = max(crops, key=lambda crop: np.abs(np.diff(to_float(crop[0][::4, ::4]), axis=0)).mean())
        return [to_float(frame) for frame in best_crop]

    def _generate_clip(self, scenes: SceneCollection, crop_size: int, stage: str, rng: np.random.Generator) -> Tensor:
        """Return inputs and targets ``(frame_count, C, H, W)`` for ``stage``, by restoring a random clip of ``scenes``.

        The channels are the generator's input (3, or 9 if ``temporal``), the RGB target and its confidence. ``H`` and
        ``W`` are from ``crop_size`` to ``crop_size + margin`` pixels.
        """
        scene_index = int(rng.choice(_find_clip_scene_indices(scenes)))
        source_indices = scenes.sample_clip_indices(scene_index, self.frames, rng)
        frames = scenes.read_frames(scene_index, source_indices) or scenes.sample_frames(rng)
        frames = self._sample_detailed_crop(frames, crop_size + self.margin, rng)
        indices = self._select_frame_indices(source_indices[: len(frames)], stage, rng)
        restored_frames = list(_load_restorer(self.model).stream(frames, live=False))
        y = _gather_frames(frames, indices)
        if not self.temporal:
            return torch.cat([y, *_compute_target(y, restored_frames, indices)], 1)
        normalization = estimate_normalization(y[:1])
        fusion_length = int(rng.choice(INPUT_FUSION_FRAME_COUNTS))
        center = fusion_length // 2
        windows = torch.stack([_gather_frames(frames, indices + offset - center) for offset in range(fusion_length)])
        y = fuse_batch(normalization.normalize_image(windows), [center], LIVE_LOOKAHEAD_FRAMES)[center]
        target, confidence = _compute_target(
            normalization.denormalize_image(y[:, FUSED_CHANNELS]), restored_frames, indices
        )
        return torch.cat([y, normalization.normalize_image(target), confidence], 1)

    def generate_clips(
        self, scenes: SceneCollection, crop_size: int, stage: str, clip_count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return ``clip_count`` random clips of ``scenes`` for ``stage``, ``(clip_count, frame_count, H, W, C)``.

        The channels are the generator's input, the RGB target and its confidence. ``H`` and ``W`` are from
        ``crop_size`` to ``crop_size + margin`` pixels.
        """
        clips = [self._generate_clip(scenes, crop_size, stage, rng) for _ in range(clip_count)]
        return np.stack([clip.permute(0, 2, 3, 1) for clip in clips])
