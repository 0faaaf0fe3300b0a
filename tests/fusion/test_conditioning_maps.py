"""The generator infers the blur from its conditioning maps, so they must depend only on the turbulence strength."""

import numpy as np
import pytest
import torch
from fixtures import add_turbulence, load_photo_crop

from realatm.fusion.stacking.stacker import Stacker
from realatm.fusion.video.pipeline import FusionOptions, fuse_clip

SCENE = load_photo_crop(128, 128, top=40)


def render_last_frame(frames):
    """Fuse ``frames``, and return the ``ConditionedFrame`` of the last one."""
    *_, last_frame = fuse_clip(map(torch.from_numpy, frames), FusionOptions(scale=1))
    with torch.inference_mode():
        return last_frame.stabilized.render_frame().conditioned


@pytest.fixture(scope="module")
def turbulent_clip():
    return add_turbulence([SCENE] * 72, correlation=0)


@pytest.fixture(scope="module")
def baseline(turbulent_clip):
    return render_last_frame(turbulent_clip)


def test_tilt_is_proportional_to_five_sixths_power_of_turbulence_strength(baseline):
    half_strength = render_last_frame(add_turbulence([SCENE] * 40, 0.75, correlation=0))
    assert float(baseline.tilt / half_strength.tilt) == pytest.approx(2 ** (5 / 6), rel=0.15)


def test_tilt_is_independent_of_frame_rate(baseline):
    high_frame_rate = render_last_frame(add_turbulence([SCENE] * 72, correlation=0.8))
    assert float(high_frame_rate.tilt / baseline.tilt) == pytest.approx(1, abs=0.2)


def test_nonrigid_scene_motion_does_not_inflate_tilt(baseline):
    rows, columns = np.mgrid[:128, :128]
    shifts = (np.rint(6 * np.sin(time / 5) * np.sin(rows / 20)).astype(int) for time in range(40))
    frames = [SCENE[rows, (columns + shift).clip(0, 127)] for shift in shifts]
    assert float(render_last_frame(add_turbulence(frames, correlation=0)).tilt / baseline.tilt) < 1.3


def test_variance_is_independent_of_clip_length(turbulent_clip, baseline):
    short_clip_variance = render_last_frame(turbulent_clip[:14]).variance
    assert float(short_clip_variance.mean() / baseline.variance.mean()) == pytest.approx(1, abs=0.3)


def test_stacking_and_video_fusion_estimate_same_tilt(turbulent_clip, baseline):
    stack = Stacker(list(map(torch.from_numpy, turbulent_clip)), torch.device("cpu"), scale=1).stack_frames()
    assert float(stack.conditioned.tilt / baseline.tilt) == pytest.approx(1, abs=0.15)
