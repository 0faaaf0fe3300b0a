"""Incompatible CUDA drivers, precision on CUDA, and the probe of PyTorch's private int8 operators."""

import ctypes
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from fixtures import (
    build_small_generator,
    get_cli_error,
    load_photo_crop,
    measure_psnr,
    run_cli,
    write_frames,
)

from realatm import Restorer
from realatm.devices import get_cuda_driver_error
from realatm.networks import quantization
from realatm.restoration import inference


@pytest.fixture
def image_path(tmp_path):
    return write_frames(tmp_path / "images", [load_photo_crop()]) / "frame0.png"


@pytest.fixture
def mock_driver(monkeypatch):
    """Mock a GPU that NVML lists but CUDA fails to initialize. The result's ``version`` is the driver version."""

    def fail_init():
        raise RuntimeError("CUDA unknown error.\nMore text")

    def get_version(buffer, _):
        buffer.value = state.version

    state, load_library = SimpleNamespace(version=b"550.54.15"), ctypes.CDLL
    nvml = SimpleNamespace(nvmlInit=lambda: 0, nvmlSystemGetDriverVersion=get_version)
    monkeypatch.setattr(
        ctypes, "CDLL", lambda name, **kwargs: nvml if "nvidia-ml" in str(name) else load_library(name, **kwargs)
    )
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", fail_init)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    inference._warn_once.cache_clear()
    return state


def test_old_driver_logs_one_warning_and_falls_back_to_cpu(mock_driver, model, image_path, caplog):
    run_cli("restore", image_path, "--model", model)
    assert Restorer.load(model).device.type == "cpu"
    (warning,) = caplog.messages
    assert all(part in warning for part in ("using the CPU", "550.54.15", "580 or later", "update the driver"))


@pytest.mark.parametrize("command", ["restore", "evaluate", "adapt", "ui"])
def test_old_driver_is_an_error_if_cuda_is_requested(mock_driver, command, image_path, tmp_path):
    output = [] if command == "ui" else ["-o", tmp_path / "result"]
    assert "550.54.15" in get_cli_error(command, image_path.parent, *output, "--device", "cuda:0")


def test_recent_driver_is_not_reported_as_old(mock_driver):
    mock_driver.version = b"590.1"
    assert "590.1 (CUDA unknown error); reboot" in get_cuda_driver_error()


def test_driver_is_not_reported_without_visible_gpu(mock_driver, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert get_cuda_driver_error() is None


@pytest.mark.parametrize(
    ("dtype", "is_shipped", "expects_fp16"),
    [("u1", True, True), ("u2", True, False), ("f4", True, False), ("u1", False, False)],
)
def test_cuda_uses_float16_only_if_reduced_precision_is_allowed(dtype, is_shipped, expects_fp16, monkeypatch):
    def record_precision(generator, y, tile):
        modes.append((torch.is_autocast_enabled("cuda"), torch.backends.cudnn.conv.fp32_precision))
        return y

    restorer, modes = Restorer(build_small_generator(), "cpu"), []
    restorer.generator.supports_reduced_precision = is_shipped
    restorer.inference.device = torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(inference, "run_tiled", record_precision)
    monkeypatch.setattr("realatm.restoration.postprocessing.pixels_to_planes", lambda *_: torch.zeros(1, 3, 16, 16))
    restorer(np.zeros((16, 16, 3), dtype))
    assert modes == [(True, "tf32") if expects_fp16 else (False, "ieee")]
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("failure_mode", ["signature", "result"])
def test_inference_falls_back_to_floating_point_if_int8_operators_fail(failure_mode, monkeypatch, request):
    def run_broken_convolution(*arguments):
        if failure_mode == "signature":
            raise RuntimeError("qconv2d_pointwise() expected at most 16 arguments")
        return original_operator(*arguments) * 2

    original_operator = torch.ops.onednn.qconv2d_pointwise
    monkeypatch.setattr(torch.ops.onednn, "qconv2d_pointwise", run_broken_convolution)
    quantization.cpu_has_int8.cache_clear()
    request.addfinalizer(quantization.cpu_has_int8.cache_clear)
    restorer, image = Restorer.load("video", "cpu"), cv2.GaussianBlur(load_photo_crop(128, 128), (0, 0), 1.5)
    assert measure_psnr(restorer(image), restorer(image.astype("u2") * 257)) > 50
    assert not quantization.cpu_has_int8()


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2")
def test_int8_probe_succeeds_and_preserves_rng_state():
    quantization.cpu_has_int8.cache_clear()
    state = torch.get_rng_state()
    assert quantization.cpu_has_int8() and torch.equal(state, torch.get_rng_state())
