"""Every consumer of clips gets frames that are consecutive in their source, whatever ``data.video_megabytes`` is."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from fixtures import compose_config, load_photo_crop, write_clip, write_frames

from realatm.data.cache import ArrayCache
from realatm.data.distillation import Distillation
from realatm.data.layouts import Case
from realatm.data.pack import pack_dataset
from realatm.data.pairs import PairedScenes
from realatm.data.scenes import SceneCollection
from realatm.media.frame import from_float
from realatm.media.sources import Source, find_sources

FRAME_COUNT = 400
"""A limit of 1 MB fits 151 of the numbered frames."""


def make_numbered_frame(index):
    """Return a uniform frame whose color encodes ``index``."""
    return np.full((48, 48, 3), (index % 200, index // 200, 0), np.uint8)


def decode_indices(frames):
    """Return the index that :func:`make_numbered_frame` encoded in each of ``frames``."""
    pixels = (frame if frame.dtype == np.uint8 else from_float(frame) for frame in frames)
    return [int(frame[0, 0, 0]) + 200 * int(frame[0, 0, 1]) for frame in pixels]


def assert_consecutive_frames(clips, expected_length):
    assert clips
    for indices in map(decode_indices, clips):
        assert indices == list(range(indices[0], indices[0] + expected_length))


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    frames = [make_numbered_frame(index) for index in range(FRAME_COUNT)]
    return Source(write_clip(tmp_path_factory.mktemp("video") / "long.mov", frames, "png", "rgb24"))


@pytest.mark.parametrize("method", [SceneCollection.sample_frames, SceneCollection.sample_clip])
def test_clips_of_video_above_size_limit_are_consecutive_and_full_length(video, method):
    config = compose_config("experiment=video")
    frame_count = max(config.clips.longest, config.distillation.frames)
    scenes, rng = SceneCollection([video], video_megabytes=1), np.random.default_rng(0)
    clips = [method(scenes, rng, frame_count) for _ in range(20)]
    assert_consecutive_frames(clips, frame_count)
    assert {decode_indices(clip)[0] >= FRAME_COUNT // 2 for clip in clips} == {False, True}


def test_clip_is_truncated_to_segment_length(video):
    assert_consecutive_frames(
        [SceneCollection([video], video_megabytes=1).sample_frames(np.random.default_rng(0), 120)], 151 // 2
    )


@pytest.mark.parametrize("estimated_count", [0, 700, 5000])
def test_clips_are_consecutive_despite_wrong_container_frame_count(video, estimated_count, monkeypatch, tmp_path):
    monkeypatch.setattr(Source, "info", replace(video.info, frame_count=estimated_count))
    scenes, rng = SceneCollection([video], 1, ArrayCache(tmp_path)), np.random.default_rng(0)
    assert_consecutive_frames([scenes.sample_frames(rng, 52) for _ in range(10)], 52)


def test_distillation_restores_consecutive_frames(video, monkeypatch):
    clips = []

    def record_clip(frames, live):
        clips.append(frames)
        return frames

    monkeypatch.setattr("realatm.data.distillation._load_restorer", lambda _: SimpleNamespace(stream=record_clip))
    Distillation("video", 1, 40, 16).generate_clips(
        SceneCollection([video], 1), 32, "train", 4, np.random.default_rng(0)
    )
    assert_consecutive_frames(clips, 40)


def test_paired_crops_and_packed_frames_of_video_above_size_limit_are_consecutive(video, tmp_path):
    pairs, rng = PairedScenes([Case("long", video, video)], 1, ArrayCache()), np.random.default_rng(0)
    assert_consecutive_frames([clip for _ in range(5) for clip in pairs.sample_crops(16, rng, 40)], 40)
    pack_dataset(video.path, tmp_path / "pack", 10**6)
    assert_consecutive_frames([SceneCollection(find_sources(tmp_path / "pack")).sample_frames(rng, 40)], 32)


def test_seed_determines_clip_start_in_video_below_size_limit(video):
    scenes, rng, reference_rng = SceneCollection([video]), np.random.default_rng(0), np.random.default_rng(0)
    for _ in range(10):
        reference_rng.integers(1)
        start = reference_rng.integers(FRAME_COUNT - 40 + 1)
        assert decode_indices(scenes.sample_frames(rng, 40)) == list(range(start, start + 40))


@pytest.mark.parametrize("defect", ["corrupt", "resized"])
def test_clip_ends_before_corrupt_or_resized_frame(tmp_path, defect):
    frames = [make_numbered_frame(index) for index in range(8)]
    write_frames(tmp_path, [*frames[:3], load_photo_crop(), *frames[4:]])
    if defect == "corrupt":
        (tmp_path / "frame3.png").write_bytes(b"")
    source = Source(tmp_path, tuple(sorted(tmp_path.iterdir())))
    assert_consecutive_frames([SceneCollection([source]).sample_frames(np.random.default_rng(0), 8)], 3)


def test_paired_clip_ends_before_corrupt_frame(tmp_path):
    write_frames(tmp_path, [make_numbered_frame(index) for index in range(8)])
    (tmp_path / "frame3.png").write_bytes(b"")
    source = Source(tmp_path, tuple(sorted(tmp_path.iterdir())))
    pairs = PairedScenes([Case("frames", source, source)], 1, ArrayCache())
    assert_consecutive_frames(pairs.sample_crops(16, np.random.default_rng(0), 8), 3)
