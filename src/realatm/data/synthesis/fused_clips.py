"""The video model's samplers, whose clips pass through the same fusion as the input of ``realatm restore``."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from realatm.data.clip_cache import ClipCache, compute_cache_key
from realatm.data.crops import Batch, sample_random_crop
from realatm.data.pairs import PairedScenes
from realatm.data.scenes import SceneCollection
from realatm.data.synthesis.degradation import DegradationConfig
from realatm.data.synthesis.scenes import (
    HIGH_MOTION_SCENE_PROBABILITIES,
    LOW_MOTION_SCENE_PROBABILITIES,
    UNDERWATER_SCENE_PROBABILITIES,
    synthesize_clean_clip,
)
from realatm.data.synthesis.training_clip import TrainingClip
from realatm.fusion.constants import FILE_LOOKAHEAD_FRAMES, LIVE_LOOKAHEAD_FRAMES
from realatm.fusion.video.batched import fuse_batch
from realatm.media.frame import to_float
from realatm.networks.conditioning import (
    CONDITIONED_CHANNEL_COUNT,
    FRAME_CHANNELS,
    FRAME_COUNT_CHANNEL,
    FUSED_CHANNELS,
    decode_frame_count,
    encode_frame_count,
)
from realatm.optics.camera import Camera
from realatm.optics.simulator import Simulator
from realatm.tensors import as_array

STORED_FRAMES_PER_CLIP = 4
"""The number of fused frames of each clip that are written to the cache."""
CLIP_BATCH_SIZE = 4
"""The default number of clips that are fused in one batch."""
REAL_CLIP_FRACTION = 1 / 20
"""The number of cached real clips for the student, as a fraction of ``clips.count``."""
STACKED_INPUT_PROBABILITY = 0.1
"""The probability that a crop's ``FRAME_CHANNELS`` are replaced by its ``FUSED_CHANNELS``, as for a stacked still."""
SINGLE_FRAME_PROBABILITY = 0.03
"""The probability that a training clip has only one frame."""
UNIFORM_LENGTH_PROBABILITY = 0.15
"""The probability that a clip's frame count is sampled from 1 to ``clips.longest``, and not only the upper half."""
LIVE_FUSION_PROBABILITY = 0.2
"""The probability that a batch is fused with ``LIVE_LOOKAHEAD_FRAMES`` instead of ``FILE_LOOKAHEAD_FRAMES``."""
UNNORMALIZED_CLIP_PROBABILITY = 0.5
"""The probability that a simulated clip skips exposure normalization, to model a dark or hazy part of a frame."""
TURBULENT_TARGET_FLOW_FRACTION = 0.8
"""The fraction of the optical flow by which the ground truth is warped toward the fused frame, with turbulence."""
TURBULENCE_FREE_TARGET_FLOW_FRACTION = 0.9
"""The fraction of the optical flow by which the ground truth is warped toward the fused frame, without turbulence."""
BASELINE_TEXT_PROBABILITY_FACTOR = 0.15
"""Multiplies the probability of synthetic text in the clips that ``clips.plain`` and ``clips.compressed`` select."""
CONVERGED_FRAME_COUNT = 10
"""The number of fused frames above which another frame barely changes their temporal average."""


def _sample_clip_length(max_frame_count: int, rng: np.random.Generator) -> int:
    """Return a random frame count from 1 to ``max_frame_count``, usually in the upper half of that range."""
    quantile = rng.random()
    if quantile < SINGLE_FRAME_PROBABILITY:
        return 1
    min_frame_count = 1 if quantile < SINGLE_FRAME_PROBABILITY + UNIFORM_LENGTH_PROBABILITY else max_frame_count // 2
    return int(rng.integers(min_frame_count, max_frame_count + 1))


def _sample_stored_frame_indices(frame_count: int, rng: np.random.Generator) -> list[int]:
    """Return ``STORED_FRAMES_PER_CLIP`` random frame indices below ``frame_count``.

    Two are sampled from the whole clip and the others from its last 16 frames, because most frames of a real video
    are fused with many preceding frames.
    """
    late_indices = frame_count - 1 - rng.integers(min(frame_count, 16), size=STORED_FRAMES_PER_CLIP - 2)
    return [*late_indices, *rng.integers(frame_count, size=2)]


def _fuse_clips(clips: list[TrainingClip], device: str, rng: np.random.Generator) -> np.ndarray:
    """Return ``clips`` fused on ``device``, as ``(len(clips), STORED_FRAMES_PER_CLIP, H, W, C)``.

    Clips of equal length are fused in one batch. The channels are those of ``TrainingClip.pack_frame_channels``.
    """
    lookahead = LIVE_LOOKAHEAD_FRAMES if rng.random() < LIVE_FUSION_PROBABILITY else FILE_LOOKAHEAD_FRAMES
    clips_by_length, packed_clips = defaultdict(list), []
    for clip in clips:
        clips_by_length[len(clip.frames)].append(clip)
    for frame_count, batch in clips_by_length.items():
        frames = torch.from_numpy(np.stack([clip.frames for clip in batch], 1)).permute(0, 1, 4, 2, 3)
        frame_indices = _sample_stored_frame_indices(frame_count, rng)
        fused_frames = fuse_batch(frames.to(device).contiguous(), frame_indices, lookahead)
        packed_clips += [
            [
                clip.pack_frame_channels(index, as_array(fused_frames[index][clip_index, None]))
                for index in frame_indices
            ]
            for clip_index, clip in enumerate(batch)
        ]
    return np.array(packed_clips)


def _unpack_real_samples(crops: Tensor, _: Tensor) -> Batch:
    """Return ``crops``, the video model's input ``(B, 9, H, W)``, under the batch key ``real``."""
    return {"real": crops}  # crops stay in half precision until they reach the device


def _augment_frame_count(encoded_counts: Tensor, random_values: Tensor) -> Tensor:
    """Return ``encoded_counts`` with the excess over ``CONVERGED_FRAME_COUNT`` multiplied by a factor from 1 to 6.

    ``encoded_counts`` and the result are ``(B, H, W)``, in the encoding of ``encode_frame_count``. ``random_values``
    ``(B, 1, 1)`` is uniform in [0, 1). Real videos are far longer than cached clips, so without this augmentation only
    turbulence-free clips would reach a high frame count.
    """
    counts = decode_frame_count(encoded_counts.float())
    excess_counts = (counts - CONVERGED_FRAME_COUNT).clamp(min=0)
    return encode_frame_count(counts + excess_counts * (6 * random_values - 1).clamp(min=0))


def _unpack_teacher_samples(crops: Tensor, random_values: Tensor) -> Batch:
    """Return ``y``, ``x`` and, if it is present, ``phi`` from the channels of ``crops``, ``(B, C, H, W)``.

    ``y`` is ``(B, 9, H, W)``, ``x`` is ``(B, 3, H, W)`` and ``phi`` is ``(B, 4, H/2, W/2)``.
    ``random_values``, ``(B, 5)`` and uniform in [0, 1), controls three augmentations: a permutation of the color
    channels, replacement of the current frame by the fused frame, and an increase of the frame count.
    """
    y, x, phi = crops.tensor_split([CONDITIONED_CHANNEL_COUNT, CONDITIONED_CHANNEL_COUNT + 3], 1)
    permutation_keys, stacking_values, count_values = random_values[..., None, None].split([3, 1, 1], 1)
    permutation = permutation_keys.argsort(1).expand_as(x)
    is_stacked = stacking_values < STACKED_INPUT_PROBABILITY
    y[:, FUSED_CHANNELS] = y[:, FUSED_CHANNELS].gather(1, permutation)
    y[:, FRAME_CHANNELS] = y[:, FUSED_CHANNELS].where(is_stacked, y[:, FRAME_CHANNELS].gather(1, permutation))
    y[:, FRAME_COUNT_CHANNEL] = _augment_frame_count(y[:, FRAME_COUNT_CHANNEL], count_values[:, 0])
    samples = {"x": x.gather(1, permutation), "y": y}
    if phi.shape[1]:  # fusion has removed the tilt, so the two tilt maps are zero
        samples["phi"] = F.pad(phi[..., ::2, ::2], (0, 0, 0, 0, 2, 0))
    return samples


@dataclass(frozen=True)
class FusedClipFactory:
    """Factory of the video model's samplers. The fields after ``camera`` are the keys of the ``clips`` config section.

    Args:
        count: The maximum number of the teacher's clips in the cache.
        margin: The clip size minus the crop size, in pixels.
        longest: The maximum frame count of a clip.
        plain: The probability of the baseline degradation: the paper's turbulence and an almost ideal camera.
        calm: The probability of no turbulence, with or without water-surface distortion.
        drawn: The probability of synthetic text and shapes as the scene.
        zooms: The choices of ``DegradationConfig.zoom`` for the clips with randomly varied degradations.
        compressed: The probability of the paper's turbulence with sensor noise and H.264.
        restraint: The fraction of the fused frame's blur sigma that is applied to the ground truth. Baseline,
            turbulence-free and text clips keep a sharp ground truth.
        reuse: The number of samples after which one more clip is used, or 0 to use all clips from the start.
        batch: The number of clips that are fused together on ``device`` and stored in one file.
        exact: The probability that only ``simulator`` and ``camera`` are applied.
    """

    simulator: Simulator
    camera: Camera
    count: int
    margin: int
    longest: int
    plain: float
    calm: float
    drawn: float
    zooms: list[float]
    compressed: float = 0.0
    restraint: float = 0.0
    reuse: int = 0
    batch: int = CLIP_BATCH_SIZE
    device: str = "cpu"
    exact: float = 0.0

    def __call__(self, key: str, scenes: SceneCollection, crop_size: int, stage: str) -> ClipCache:
        """Return the sampler of ``stage`` for the batch ``key``: ``x`` for the teacher, or ``real`` for the student.

        ``scenes`` supplies the source frames, ``stage`` names the dataset split, and ``crop_size`` is in pixels.
        """
        is_teacher = key == "x"
        clip_count = max(round(self.count * (1 if is_teacher else REAL_CLIP_FRACTION)), min(self.count, 12))
        return ClipCache(
            generate_clips=partial(self.generate_clips, is_teacher, scenes, crop_size),
            unpack_samples=_unpack_teacher_samples if is_teacher else _unpack_real_samples,
            scenes=scenes,
            cache_key=compute_cache_key((replace(self, count=0, reuse=0), key, crop_size, stage), scenes),
            stage=stage,
            crop_size=crop_size,
            clip_count=clip_count,
            clips_per_file=self.batch,
            crops_per_clip=self.reuse,
        )

    def generate_clips(
        self, is_teacher: bool, scenes: SceneCollection, crop_size: int, clip_count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return ``clip_count`` fused random clips of ``scenes``, ``(clip_count, STORED_FRAMES_PER_CLIP, H, W, C)``.

        ``H`` and ``W`` are ``crop_size + margin`` pixels, and the channels are those of
        ``TrainingClip.pack_frame_channels``. With ``is_teacher``, unpaired scenes are clean and get a simulated
        degradation.
        """
        frame_count = _sample_clip_length(self.longest, rng)
        if isinstance(scenes, PairedScenes):
            create_clip = self._sample_paired_clip
        else:
            create_clip = self._simulate_clip if is_teacher else self._sample_real_clip
        clips = [create_clip(scenes, crop_size + self.margin, frame_count, rng) for _ in range(clip_count)]
        return _fuse_clips(clips, self.device, rng)

    def _simulate_clip(
        self, scenes: SceneCollection, size: int, frame_count: int, rng: np.random.Generator
    ) -> TrainingClip:
        """Return a synthetically degraded clip of ``scenes`` with its ground truth. The degradation type is random.

        The clip has up to ``frame_count`` frames of ``size`` × ``size`` pixels.
        """
        quantile, use_text = rng.random(), rng.random() < self.drawn
        scene_probabilities, alignment_weight, target_blur_fraction = (
            HIGH_MOTION_SCENE_PROBABILITIES,
            TURBULENT_TARGET_FLOW_FRACTION,
            0.0,
        )
        if quantile < self.exact:
            degradation = DegradationConfig(self.simulator, self.camera)
            scene_probabilities, target_blur_fraction = LOW_MOTION_SCENE_PROBABILITIES, self.restraint
        elif quantile < self.exact + self.plain:
            degradation = DegradationConfig.sample_baseline_config(self.simulator.kernels, rng)
            scene_probabilities = LOW_MOTION_SCENE_PROBABILITIES
            use_text &= rng.random() < BASELINE_TEXT_PROBABILITY_FACTOR
        elif quantile < self.exact + self.plain + self.compressed:
            degradation = DegradationConfig.sample_compressed_config(self.simulator.kernels, self.camera, rng)
            target_blur_fraction = self.restraint
            use_text &= rng.random() < BASELINE_TEXT_PROBABILITY_FACTOR
        elif quantile > 1 - self.calm:
            sharp_camera = replace(self.camera, blur=(0, 0), sharpen=(0, 0))
            degradation = DegradationConfig(None, sharp_camera, water_distortion=rng.random() < 0.7)
            alignment_weight = TURBULENCE_FREE_TARGET_FLOW_FRACTION
            scene_probabilities = (
                UNDERWATER_SCENE_PROBABILITIES if degradation.water_distortion else HIGH_MOTION_SCENE_PROBABILITIES
            )
        else:
            zoom = float(rng.choice(self.zooms))
            degradation = DegradationConfig.sample_varied_config(self.simulator, self.camera, zoom, rng)
            target_blur_fraction = self.restraint
        if use_text:  # the edges of text reveal the blur kernel, whereas the finest detail of foliage is unrecoverable
            target_blur_fraction = 0.0
        clean_frames = synthesize_clean_clip(
            scenes, scene_probabilities, size, frame_count, use_text, degradation.zoom, rng
        )
        ground_truth, frames, phi = degradation.degrade_clip(clean_frames, int(rng.integers(1 << 62)))
        clip = TrainingClip(frames, ground_truth, phi, alignment_weight, max(degradation.zoom, 1), target_blur_fraction)
        return clip if rng.random() < UNNORMALIZED_CLIP_PROBABILITY else clip.normalize_exposure()

    def _sample_paired_clip(
        self, scenes: SceneCollection, size: int, frame_count: int, rng: np.random.Generator
    ) -> TrainingClip:
        """Return an exposure-normalized random crop of a paired dataset's clip, with its ground truth.

        The clip has up to ``frame_count`` frames of ``size`` × ``size`` pixels.
        """
        assert isinstance(scenes, PairedScenes)
        return TrainingClip(*scenes.sample_crops(size, rng, frame_count)).normalize_exposure()

    def _sample_real_clip(
        self, scenes: SceneCollection, size: int, frame_count: int, rng: np.random.Generator
    ) -> TrainingClip:
        """Return an exposure-normalized random crop of a real clip, without ground truth.

        The clip has up to ``frame_count`` frames of ``size`` × ``size`` pixels.
        """
        crops = sample_random_crop(scenes.sample_frames(rng, frame_count), size, rng)
        return TrainingClip([to_float(crop) for crop in crops]).normalize_exposure()
