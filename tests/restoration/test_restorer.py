"""``Restorer``: array handling, tiling, devices, the shipped models and ONNX export."""

import numpy as np
import onnxruntime
import pytest
import torch
from fixtures import (
    add_turbulence,
    build_small_generator,
    build_small_unet,
    convert_to_batch,
    get_cli_error,
    load_photo_crop,
    measure_psnr,
    run_cli,
)
from hypothesis import given
from hypothesis import strategies as st

from realatm import InputError, Restorer
from realatm.fusion.video.pipeline import generate_conditioned_frames
from realatm.media.frame import to_float
from realatm.networks.ddf import apply_ddf_unfold, use_ddf_backend
from realatm.restoration import inference, tiling
from realatm.restoration.modelfile import SHIPPED_MODEL_NAMES, load_generator, locate_model
from realatm.tensors import as_array, as_batch


@given(
    st.integers(1, 40),
    st.integers(1, 40),
    st.sampled_from([(), (1,), (2,), (3,), (4,)]),
    st.sampled_from(["u1", "u2", "f4", "f8"]),
)
def test_result_preserves_input_shape_dtype_and_alpha(height, width, channels, dtype):
    frame = (np.random.default_rng(0).random((height, width, *channels)) * (255 if dtype[0] == "u" else 1)).astype(
        dtype
    )
    result = Restorer(build_small_generator(blocks=1), "cpu")(frame)
    assert (result.shape, result.dtype) == (frame.shape, frame.dtype)
    assert channels not in ((2,), (4,)) or np.array_equal(result[..., -1], frame[..., -1])


@given(st.integers(33, 130), st.integers(33, 130), st.integers(32, 70), st.sampled_from([1, 2]))
def test_tiled_result_equals_untiled(height, width, tile, stride):
    generator, frame = build_small_generator(stride=stride, blocks=3), load_photo_crop(height, width).astype("f4") / 255
    tiled, untiled = (Restorer(generator, "cpu", size)(frame) for size in (tile, 4096))
    assert np.abs(tiled - untiled).max() < 1e-4 and np.abs(untiled - frame).max() > 0.02


@given(st.integers(33, 330), st.integers(33, 330), st.integers(64, 120))
def test_tiled_unet_result_equals_untiled(height, width, tile):
    generator, frame = build_small_unet(), load_photo_crop(height, width).astype("f4") / 255
    tiled, untiled = (Restorer(generator, "cpu", size)(frame) for size in (tile, 4096))
    assert np.abs(tiled - untiled).max() < 1e-4 and np.abs(untiled - frame).max() > 0.02


def test_unet_receptive_field_matches_declared_radius():
    generator, y = build_small_unet().double(), torch.rand(1, 9, 8, 400, dtype=torch.float64, requires_grad=True)
    generator(y)[..., 200:208].sum().backward()
    columns, radius = y.grad.abs().sum((0, 1, 2)).nonzero(), generator.architecture.reach
    assert 200 - radius <= columns.min() <= 216 - radius and 191 + radius <= columns.max() < 208 + radius


def test_result_is_independent_of_tile_size_when_global_pooling_uses_patch_mosaic(monkeypatch):
    monkeypatch.setattr("realatm.networks.generator.MAX_EXACT_GLOBAL_POOLING_AREA", 0)
    tiled, untiled = (
        Restorer.load("realatm", "cpu", size)(load_photo_crop(300, 330)).astype(int) for size in (100, 4096)
    )
    assert np.abs(tiled - untiled).max() <= 1


def test_tile_size_is_reduced_after_out_of_memory_error(model, monkeypatch):
    expected = Restorer.load(model)(load_photo_crop())

    def run_with_memory_limit(generator, y, tile):
        if tile > 64:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return tiling.run_tiled(generator, y, tile)

    monkeypatch.setattr(inference, "run_tiled", run_with_memory_limit)
    assert measure_psnr(Restorer.load(model)(load_photo_crop()), expected) > 55


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_optimized_inference_matches_float32_reference(device, monkeypatch):
    monkeypatch.setattr(inference, "DDF_COMPILATION_PIXEL_THRESHOLDS", {})
    with use_ddf_backend(apply_ddf_unfold):
        x_hat = load_generator("realatm")(convert_to_batch(load_photo_crop()))
    expected = x_hat[0].permute(1, 2, 0).clamp(0, 1).numpy()
    assert measure_psnr(Restorer.load("realatm", device)(load_photo_crop() / 255), expected) > 50


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_gpu_clip_result_matches_cpu(dtype, monkeypatch):
    monkeypatch.setattr("realatm.restoration.clip_stages.KEY_FRAME_INTERVAL", 1)  # only a CPU caches residuals
    clip = [
        frame.astype(dtype) * (np.iinfo(dtype).max // 255) for frame in add_turbulence([load_photo_crop(96, 112)] * 12)
    ]
    restorers = [Restorer.load("video", device) for device in ("cpu", "cuda")]
    assert min(map(measure_psnr, *(restorer.stream(clip, prefetch=True) for restorer in restorers), strict=True)) > 50
    assert measure_psnr(*(restorer.still(clip) for restorer in restorers)) > 45


@pytest.mark.cuda
def test_cuda_graph_replay_matches_eager_result(monkeypatch):
    clip, restorer = (
        add_turbulence([load_photo_crop(96, 112, left=100 + index // 2) for index in range(110)]),
        Restorer.load("video", "cuda"),
    )
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
    replayed = list(restorer.stream(clip, prefetch=True, live=False))
    assert len(set(replays)) >= 3  # key frames, other frames, and rendering
    monkeypatch.setattr("realatm.cuda_graphs.WARM_UP_CALL_COUNT", len(clip))
    assert min(map(measure_psnr, replayed, restorer.stream(clip, live=False), strict=True)) > 50


@pytest.mark.cuda
def test_tile_size_is_reduced_under_gpu_memory_limit():
    restorer, frame = Restorer.load("video", "cuda"), np.tile(load_photo_crop(256, 256), (8, 8, 1))
    expected, tile = restorer(frame), restorer.inference.tile
    torch.cuda.empty_cache()
    memory_limit = torch.cuda.memory_reserved() + 400e6
    torch.cuda.set_per_process_memory_fraction(memory_limit / torch.cuda.get_device_properties(0).total_memory)
    try:
        assert measure_psnr(restorer(frame), expected) > 55 and restorer.inference.tile < tile
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("name", SHIPPED_MODEL_NAMES)
def test_shipped_models_are_small_and_preserve_constant_images_and_gradients(name):
    restorer = Restorer.load(name)
    assert locate_model(name).stat().st_size < 10e6
    for level in (0, 255):
        assert all((frame == level).all() for frame in restorer.stream([np.full((40, 50, 3), level, np.uint8)] * 4))
    ramp = np.tile(np.arange(30000, 30512, 2, dtype=np.uint16), (40, 1))
    assert np.abs(restorer(ramp).astype(int) - ramp).max() <= 8


def test_prefetch_preserves_order_with_reused_input_buffer(model):
    restorer, frames, buffer = (
        Restorer.load(model),
        [load_photo_crop(left=9 * index) for index in range(6)],
        load_photo_crop(),
    )
    camera_frames = (np.copyto(buffer, frame) or buffer for frame in frames)
    np.testing.assert_array_equal(
        list(restorer.stream(camera_frames, prefetch=True)), [restorer(frame) for frame in frames]
    )


@pytest.mark.parametrize(
    "frame",
    [
        np.zeros((3, 20, 20), "u1"),
        np.zeros((0, 4)),
        np.zeros((4, 4), int),
        np.full((4, 4), 255.0),
        np.full((4, 4), np.nan),
    ],
)
def test_invalid_arrays_are_rejected(model, frame):
    with pytest.raises(InputError, match="frame must be"):
        Restorer.load(model)(frame)


@pytest.mark.parametrize("name", ["realatm", "video"])
def test_onnx_matches_pytorch_at_any_size(tmp_path, name):
    run_cli("export", "--model", name, "-o", tmp_path / "model.onnx")
    onnxruntime.disable_telemetry_events()
    session, restorer = onnxruntime.InferenceSession(tmp_path / "model.onnx"), Restorer.load(name, "cpu")
    for size in ((64, 96), (51, 33), (1, 2)):
        y = (
            as_batch(next(generate_conditioned_frames([to_float(load_photo_crop(*size))])))
            if name == "video"
            else convert_to_batch(load_photo_crop(*size))
        )
        (result,) = session.run(None, {"y": y.numpy()})
        expected = as_array(restorer.inference(y, use_float32=True)).clip(0, 1)
        np.testing.assert_allclose(result[0].transpose(1, 2, 0), expected, atol=1e-4)


def test_onnx_graph_is_not_written_if_its_output_differs_from_model(tmp_path, monkeypatch):
    def export_wrong_graph(_, example, path, **options):
        export(torch.nn.Hardtanh(0, 1).eval(), example, path, **options)

    export = torch.onnx.export
    monkeypatch.setattr(torch.onnx, "export", export_wrong_graph)
    assert "does not match" in get_cli_error("export", "-o", tmp_path / "model.onnx") and not list(tmp_path.iterdir())
