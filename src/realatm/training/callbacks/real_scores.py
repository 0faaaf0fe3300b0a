"""Logs BRISQUE and PIQE of held-out real footage at each validation: the scores of the paper's Table 2."""

import logging
import math
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng

from realatm.data.scenes import SceneCollection
from realatm.errors import InputError
from realatm.media.frame import to_float
from realatm.metrics.frame_sampling import select_evenly_spaced_indices
from realatm.metrics.iqa import DEFAULT_METRICS, MIN_IMAGE_SIZE, Metric, describe_failure, load_metrics
from realatm.metrics.noise_control import add_control_noise
from realatm.restoration.restorer import Restorer
from realatm.tensors import as_batch
from realatm.training.module import RealATM

log = logging.getLogger(__name__)
CLIP_FRAME_COUNT = 8
"""The frames restored from the start of each scene. Distillation's split by time also holds out these frames."""
RESTORED_PREFIX, INPUT_PREFIX, NOISE_CONTROL_PREFIX = "real/", "real/input_", "real/noise_"
REAL_SCORE_KEYS = [
    prefix + name for prefix in (RESTORED_PREFIX, INPUT_PREFIX, NOISE_CONTROL_PREFIX) for name in DEFAULT_METRICS
]


class ValidationClip(NamedTuple):
    """Consecutive real ``frames``, each ``(H, W, C)`` in its stored dtype, and the indices of those that are scored."""

    frames: list[np.ndarray]
    scored_indices: list[int]


def _crop_center(frame: np.ndarray, size: int) -> np.ndarray:
    """Return a copy of the central ``size`` by ``size`` pixels of ``frame``, ``(H, W, C)``, or of as many as it has."""
    top, left = (max(length - size, 0) // 2 for length in frame.shape[:2])
    return np.array(frame[top : top + size, left : left + size])


def read_validation_clips(scenes: SceneCollection, frame_count: int, crop_size: int) -> list[ValidationClip]:
    """Return clips of evenly spaced ``scenes`` with up to ``frame_count`` scored frames in total.

    Frames are cropped to at most ``crop_size`` pixels. A scene that is too small for the metrics is skipped.
    """
    scene_indices, clips = select_evenly_spaced_indices(len(scenes.sources), frame_count), []
    for scene_index in scene_indices:
        frames = scenes.read_frames(scene_index, range(min(scenes.get_frame_count(scene_index), CLIP_FRAME_COUNT)))
        if frames and min(frames[0].shape[:2]) >= MIN_IMAGE_SIZE:
            scored_indices = select_evenly_spaced_indices(len(frames), frame_count // len(scene_indices))
            clips.append(ValidationClip([_crop_center(frame, crop_size) for frame in frames], scored_indices))
    return clips


class RealFootageScorer(Callback):
    """Logs ``REAL_SCORE_KEYS`` at each validation, as NaN where a metric or real footage is unavailable.

    Rank 0 restores the same frames each time, as ``realatm evaluate`` would, and broadcasts their scores. The
    arguments are the ``validation`` config section.

    Args:
        frames: The maximum number of frames to score. With 0, pyiqa is not imported.
        size: The maximum height and width of the scored center crop, in pixels.
        brisque: The path of BRISQUE's weights, which pyiqa otherwise downloads.
    """

    def __init__(self, frames: int, size: int, brisque: str | None) -> None:
        for name, value, minimum in (("frames", frames, 0), ("size", size, MIN_IMAGE_SIZE)):
            if not isinstance(value, int) or value < minimum:
                raise InputError(f"validation.{name} is {value!r}; it must be an integer of at least {minimum}")
        self.frame_count, self.crop_size = frames, size
        self.brisque_path = None if brisque is None else Path(str(brisque)).expanduser()
        if self.brisque_path and not self.brisque_path.is_file():
            raise InputError(f"validation.brisque is {brisque}, which is not a file; pass brisque_svm_weights.pth")
        self.clips: list[ValidationClip] = []
        self.metrics: dict[str, Metric] = {}
        self.baseline_scores: dict[str, float] = {}

    @isolate_rng(include_cuda=False)
    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        """On rank 0, read the clips, load the metrics, and score the raw frames and the noise control."""
        scenes = trainer.datamodule.scenes["val"].get("real")  # type: ignore[attr-defined]
        if not (trainer.is_global_zero and self.frame_count and scenes):
            return
        self.clips = read_validation_clips(scenes, self.frame_count, self.crop_size)
        self.metrics, notes = load_metrics([], self.brisque_path, "validation.brisque")
        if notes:
            log.warning("%s", " ".join(notes))
        frames = [clip.frames[index] for clip in self.clips for index in clip.scored_indices]
        rng = np.random.default_rng(0)
        noisy_frames = [add_control_noise(frame, rng) for frame in frames]
        self.baseline_scores = self._score_frames(frames, INPUT_PREFIX)
        self.baseline_scores |= self._score_frames(noisy_frames, NOISE_CONTROL_PREFIX)

    def _score_frames(self, frames: list[np.ndarray], key_prefix: str) -> dict[str, float]:
        """Return each metric's mean over the ``(H, W, C)`` ``frames``, by ``key_prefix`` plus the metric's name.

        Frames without a finite score, such as constant ones for BRISQUE, are omitted from that metric's mean.
        """
        means = {}
        for name, metric in self.metrics.items():
            scores = []
            for frame in frames:
                try:
                    scores.append(metric(as_batch(to_float(frame))))
                except Exception as error:  # pyiqa has no common exception type, and a metric must not end a run
                    log.warning("%s failed on a validation frame (%s).", metric.heading, describe_failure(error))
            if finite_scores := list(filter(math.isfinite, scores)):
                means[key_prefix + name] = float(np.mean(finite_scores))
        return means

    @isolate_rng(include_cuda=False)
    def _score_generator(self, module: RealATM) -> dict[str, float]:
        """Return the scores of the frames that the current generator restores, by logged key, or ``{}`` if it fails."""
        # A copy, so that a tensor that the network caches in inference mode never reaches a training step.
        restorer, frames = Restorer(deepcopy(module.networks.generator), module.device), []
        for clip in self.clips:
            try:
                restored_frames = list(restorer.stream(clip.frames, live=False))
            except InputError as error:  # if the weights have diverged, ``Checkpoints`` reports that on every rank
                cause = str(error).partition(";")[0]  # the remedy is for ``realatm restore``
                log.warning("Real footage is not scored at iteration %d: %s.", module.iteration, cause)
                return {}
            frames += [restored_frames[index] for index in clip.scored_indices]
        return self._score_frames(frames, RESTORED_PREFIX)

    def on_validation_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: Any, batch_index: int, dataloader_index: int = 0
    ) -> None:
        # In a batch hook, weight averaging has swapped in its weights whatever the order of the callbacks.
        if batch_index:
            return
        scores = dict.fromkeys(REAL_SCORE_KEYS, math.nan) | self.baseline_scores
        if self.metrics:
            scores |= self._score_generator(cast(RealATM, module))
        module.log_dict(trainer.strategy.broadcast(scores), batch_size=1, logger=False)
