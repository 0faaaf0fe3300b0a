"""Clean clips: crops of real video, or still images with synthetic camera motion, moving objects and changing signs."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch

from realatm.data.crops import sample_random_crop
from realatm.data.scenes import SceneCollection
from realatm.data.synthesis.text import render_text_board
from realatm.data.synthesis.textures import generate_foliage_texture
from realatm.imaging import resize_image, warp_by_flow
from realatm.imaging.arrays import blur_array, correlate_array, resize_array, warp_array_affine
from realatm.media.frame import to_float
from realatm.tensors import as_array, as_batch

UPSAMPLED_CROP_SCALE_RANGE = (0.4, 0.85)
"""The size of a crop before upsampling, as a fraction of its output size."""


@dataclass(frozen=True)
class SceneProbabilities:
    """The probability of each feature of a clean clip. The defaults give a sharp, static photograph.

    Args:
        real_video: A clean video instead of a still image.
        foliage: A procedural texture instead of a photograph.
        upsampling: An upsampled photograph, which lacks fine detail as most video does.
        sharpening: Unsharp masking. Its halos are part of the ground truth, unlike those of the simulated camera.
        defocus: Defocus or motion blur in the ground truth, for an image that is not sharpened.
        camera_motion: Translation, and possibly rotation and zoom.
        deformation: Non-rigid motion of the scene.
        changing_sign: A rectangle whose text changes every few frames.
        moving_object: An occluder that moves independently of the camera.
        blur_text: Not a probability: whether synthetic text always gets a slight lens blur.
    """

    real_video: float = 0.0
    foliage: float = 0.0
    upsampling: float = 0.0
    sharpening: float = 0.0
    defocus: float = 0.0
    camera_motion: float = 0.0
    deformation: float = 0.0
    changing_sign: float = 0.0
    moving_object: float = 0.0
    blur_text: bool = False


# Lens blur is not part of water distortion, so the ground truth keeps it and the model does not oversharpen text.
UNDERWATER_SCENE_PROBABILITIES = SceneProbabilities(defocus=0.3, blur_text=True)
LOW_MOTION_SCENE_PROBABILITIES = SceneProbabilities(
    real_video=0.04,
    foliage=0.06,
    sharpening=0.28,
    defocus=0.08,
    camera_motion=0.3,
    deformation=0.05,
    changing_sign=0.06,
    moving_object=0.12,
)
HIGH_MOTION_SCENE_PROBABILITIES = SceneProbabilities(
    real_video=0.12,
    foliage=0.3,
    upsampling=0.4,
    defocus=0.33,
    camera_motion=0.35,
    deformation=0.15,
    changing_sign=0.1,
    moving_object=0.3,
)


def _resize_to_square(image: np.ndarray, size: int) -> np.ndarray:
    """Return the float ``image`` ``(H, W, C)`` resized to ``(size, size, C)`` and clipped to [0, 1]."""
    return resize_array(image, (size, size), "area" if len(image) > size else "cubic").clip(0, 1)


def _sample_scaled_crop(pixels: np.ndarray, size: int, use_upsampling: bool, rng: np.random.Generator) -> np.ndarray:
    """Return a random crop of ``pixels``, resized to float ``(size, size, 3)`` in [0, 1].

    ``pixels`` is ``(H, W, C)``: uint8, uint16, or float in [0, 1]. Without ``use_upsampling``, the crop is at native
    scale or downsampled by up to 2, which preserves fine detail.
    """
    scale = rng.uniform(*UPSAMPLED_CROP_SCALE_RANGE) if use_upsampling else rng.choice([1, rng.uniform(1, 2)])
    crop_size = min(round(size * scale), max(min(pixels.shape[:2]), size))
    return _resize_to_square(to_float(sample_random_crop([pixels], crop_size, rng)[0]), size)


def _apply_unsharp_mask(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return ``image``, ``(H, W, 3)`` in [0, 1], sharpened with a random radius and amount."""
    detail = image - blur_array(image, rng.uniform(0.7, 1.6))
    return (image + rng.uniform(0.3, 1.3) * detail).clip(0, 1)


def _apply_defocus_or_motion_blur(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return ``image``, ``(size, size, 3)`` in [0, 1], with defocus or motion blur, globally or in a half-plane.

    The blur is part of the ground truth, so the model must preserve it.
    """
    radius = int(rng.integers(1, 6))
    kernel = np.zeros((2 * radius + 1,) * 2, np.float32)
    if rng.random() < 0.7:
        cv2.circle(kernel, (radius, radius), radius, 1.0, -1)
    else:
        dx, dy = rng.integers(-radius, radius + 1, 2)
        cv2.line(kernel, (radius - dx, radius - dy), (radius + dx, radius + dy), 1.0)
    blurred_image = correlate_array(image, kernel / kernel.sum())
    slope_x, slope_y = rng.normal(0, 6, 2)
    coordinates = np.linspace(-1, 1, len(image), dtype=np.float32)
    ramp = rng.uniform(0, 8) + slope_x * coordinates + slope_y * coordinates[:, None]
    blend_weight = ramp.clip(0, 1).astype(np.float32)
    return image + blend_weight[..., None] * (blurred_image - image)


def _sample_oscillation(frame_count: int, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Return ``(frame_count, *shape)`` independent sums of three random sinusoids, of about unit amplitude."""
    time = np.arange(frame_count).reshape(-1, *[1] * (len(shape) + 1))
    sinusoids = np.sin(time * rng.uniform(0.05, 0.4, (3, *shape)) + rng.uniform(0, 2 * np.pi, (3, *shape)))
    return sinusoids.mean(1) * 2


def _add_deformation(clip: list[np.ndarray], rng: np.random.Generator) -> None:
    """Warp ``clip`` in place by an oscillating flow on a 3x3 grid, to model the motion of people and plants.

    Each frame is ``(H, W, 3)`` in [0, 1].
    """
    flows = _sample_oscillation(len(clip), (2, 3, 3), rng) * rng.uniform(1, 7) * (rng.random((3, 3)) < 0.6)
    for frame_index, flow in enumerate(torch.from_numpy(flows).float()):
        frame = as_batch(clip[frame_index])
        clip[frame_index] = as_array(
            warp_by_flow(frame, resize_image(flow[None], frame.shape), "cubic", "mirror")
        ).clip(0, 1)


def _render_view(
    image: np.ndarray, center: np.ndarray, size: int, angle_degrees: float = 0.0, zoom: float = 1.0
) -> np.ndarray:
    """Return the ``(size, size, C)`` view of ``image``, rotated and zoomed about ``center``, ``(x, y)`` in pixels.

    ``image`` is ``(H, W, C)`` in [0, 1], and ``zoom`` is the magnification.
    """
    matrix = cv2.getRotationMatrix2D(tuple(center.tolist()), angle_degrees, zoom)
    matrix[:, 2] += size / 2 - center
    return warp_array_affine(image, matrix, (size, size), "cubic").clip(0, 1)


def _render_camera_path(
    image: np.ndarray, size: int, frame_count: int, is_moving: bool, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return ``frame_count`` frames, each ``(size, size, 3)``, that a simulated camera records of ``image``.

    ``image`` is ``(2 * size, 2 * size, 3)`` in [0, 1]. If ``is_moving``, the camera pans with a random-walk velocity
    and jitter, and may rotate and zoom. Otherwise all frames are the same random crop.
    """
    if not is_moving:
        return [_render_view(image, size / 2 + rng.integers(size, size=2), size)] * frame_count
    velocity = rng.normal(0, 1.0, 2) + rng.normal(0, rng.uniform(0, 0.2), (frame_count, 2)).cumsum(0)
    trajectory = (velocity + rng.normal(0, rng.uniform(0, 0.15), (frame_count, 2))).cumsum(0)
    rotation_rate, zoom_rate = rng.normal(0, (0.06, 0.002)) * (rng.random() < 0.5)
    return [
        _render_view(image, size + offset, size, rotation_rate * frame_index, 1 + zoom_rate * frame_index)
        for frame_index, offset in enumerate(trajectory - trajectory.mean(0))
    ]


def _add_moving_object(clip: list[np.ndarray], texture: np.ndarray, rng: np.random.Generator) -> None:
    """Composite a moving ellipse or rectangle of ``texture`` onto ``clip``, in place.

    ``texture`` and each frame are ``(size, size, 3)`` in [0, 1]. The object's position wraps around at the frame
    borders, so that a fast object stays visible.
    """
    size, mask = len(texture), np.zeros(texture.shape[:2], np.uint8)
    extent, angle_degrees = rng.uniform(size / 10, size / 2.5, 2).tolist(), float(rng.choice([0, rng.uniform(0, 180)]))
    box = (size / 2, size / 2), extent, angle_degrees
    if rng.random() < 0.5:
        cv2.ellipse(mask, box, (255,), -1, cv2.LINE_AA)
    else:
        cv2.fillConvexPoly(mask, cv2.boxPoints(box).astype(np.int32), (255,), cv2.LINE_AA)
    rgba = np.dstack([texture, mask / np.float32(255)])
    heading = rng.uniform(0, 2 * np.pi)
    speed = 0.5 * 30 ** rng.random()  # log-uniform from 0.5 to 15 pixels per frame
    velocity, start = speed * np.array([np.cos(heading), np.sin(heading)]), rng.uniform(0, size, 2)
    trajectory = start + np.arange(len(clip))[:, None] * velocity
    if rng.random() < 0.5:  # oscillation instead of linear motion
        trajectory = start + _sample_oscillation(len(clip), (2,), rng) * rng.uniform(2, 25)
    for frame_index, frame in enumerate(clip):
        layer = _render_view(rgba, trajectory[frame_index] % size, size)
        clip[frame_index] = frame + layer[..., 3:] * (layer[..., :3] - frame)


def _add_changing_sign(clip: list[np.ndarray], rng: np.random.Generator) -> None:
    """Overwrite a rectangle of ``clip``, in place, with synthetic text that changes every 2 to 13 frames.

    Each frame is ``(size, size, 3)`` in [0, 1].
    """
    size, period = len(clip[0]), int(rng.integers(2, 14))
    text_image, (height, width) = render_text_board(size, rng), rng.integers(size // 8, size // 2, 2)
    top, left = rng.integers((size - height, size - width))
    for frame_index, frame in enumerate(clip):
        if frame_index % period == 0:
            patch = sample_random_crop([text_image], max(height, width), rng)[0][:height, :width]
        clip[frame_index] = frame.copy()
        clip[frame_index][top : top + height, left : left + width] = patch


def synthesize_clean_clip(
    scenes: SceneCollection,
    probabilities: SceneProbabilities,
    size: int,
    frame_count: int,
    use_text: bool,
    zoom: float,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """Return up to ``frame_count`` frames, ``(size, size, 3)`` in [0, 1], with features sampled by ``probabilities``.

    With ``use_text``, they show synthetic text, whose minimum size scales with ``zoom`` above 1. Otherwise they show
    content from ``scenes`` or a procedural texture.
    """
    if not use_text and rng.random() < probabilities.real_video and (frames := scenes.sample_clip(rng, frame_count)):
        crop_size = min(round(size * rng.uniform(0.6, 2)), *frames[0].shape[:2])
        return [_resize_to_square(to_float(frame), size) for frame in sample_random_crop(frames, crop_size, rng)]
    use_upsampling = rng.random() < probabilities.upsampling

    def sample_image(image_size: int) -> np.ndarray:
        """Return synthetic text, a texture or a crop of ``scenes``, as ``(image_size, image_size, 3)`` in [0, 1]."""
        if use_text:
            text_image = render_text_board(image_size, rng, max(zoom, 1))
            return blur_array(text_image, rng.uniform(0.4, 1.3)) if probabilities.blur_text else text_image
        if rng.random() < probabilities.foliage:
            image = generate_foliage_texture(image_size, rng)
        else:
            image = _sample_scaled_crop(scenes.sample_frames(rng)[0], image_size, use_upsampling, rng)
        if rng.random() < probabilities.sharpening:
            return _apply_unsharp_mask(image, rng)
        return _apply_defocus_or_motion_blur(image, rng) if rng.random() < probabilities.defocus else image

    background = sample_image(2 * size)
    clip = _render_camera_path(background, size, frame_count, rng.random() < probabilities.camera_motion, rng)
    if rng.random() < probabilities.deformation:
        _add_deformation(clip, rng)
    if rng.random() < probabilities.changing_sign:
        _add_changing_sign(clip, rng)
    if rng.random() < probabilities.moving_object:
        _add_moving_object(clip, sample_image(size), rng)
    return clip
