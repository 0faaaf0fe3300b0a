"""All backends of the decoupled dynamic filter match its definition."""

from functools import partial

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.compilers import nop

from realatm.networks.ddf import DDF, apply_ddf, apply_ddf_shifted, apply_ddf_unfold, kernels, operator
from realatm.networks.ddf.layer import standardize_filters

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def make_operands(height, width, dtype=torch.float32, device="cpu"):
    """Return seeded random features, spatial filters and channel filters."""
    torch.manual_seed(0)
    shapes = (2, 4, height, width), (2, 9, height, width), (2, 4, 9)
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def test_reference_backend_matches_formula():
    x, spatial, channel = make_operands(3, 4)
    expected = sum(
        spatial[1, 3 * i + j, 0, 1] * channel[1, 2, 3 * i + j] * x[1, 2, i - 1, j] for i in (1, 2) for j in range(3)
    )
    torch.testing.assert_close(apply_ddf_unfold(x, spatial, channel)[1, 2, 0, 1], expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", [apply_ddf, apply_ddf_shifted])
@pytest.mark.parametrize("size", [(1, 1), (1, 5), (7, 2), (9, 12)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 1e-2), (torch.bfloat16, 8e-2)])
def test_values_and_gradients_match_reference_backend(backend, size, dtype, tolerance, device):
    inputs = make_operands(*size, dtype, device)
    float64_inputs = [operand.detach().double().requires_grad_() for operand in inputs]
    y, reference_y = backend(*inputs), apply_ddf_unfold(*float64_inputs)
    output_gradient = torch.randn_like(y)
    assert y.dtype == dtype
    results = (
        [y, *torch.autograd.grad(y, inputs, output_gradient)],
        [reference_y, *torch.autograd.grad(reference_y, float64_inputs, output_gradient.double())],
    )
    for actual, expected in zip(*results, strict=True):
        torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=tolerance)


def test_gradients_match_finite_differences():
    assert torch.autograd.gradcheck(apply_ddf, make_operands(3, 4, torch.float64))


def test_shifted_backend_compiles_without_graph_breaks():
    compiled = torch.compile(apply_ddf_shifted, dynamic=True, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*make_operands(5, 6)), apply_ddf_unfold(*make_operands(5, 6)))


@pytest.mark.parametrize("device", DEVICES)
def test_uniform_filter_taps_give_finite_output_and_gradients_in_float16(device):
    layer = DDF(4).to(device, torch.float16)
    torch.nn.init.zeros_(layer.spatial.weight), torch.nn.init.ones_(layer.spatial.bias)
    x = torch.ones(1, 4, 8, 8, dtype=torch.float16, device=device, requires_grad=True)
    y = layer(x, x.mean((2, 3)))
    y.mean().backward()
    assert y.isfinite().all() and x.grad.isfinite().all()


@pytest.mark.parametrize(
    ("requires_grad", "backend_override"), [(True, None), (False, None), (False, apply_ddf_shifted)]
)
def test_standardize_filters_uses_unbiased_standard_deviation(requires_grad, backend_override):
    taps = torch.randn(5, 9, 3, 20, requires_grad=requires_grad)
    expected = (taps - taps.mean(1, True)) / (taps.var(1, keepdim=True) + 1e-5).sqrt()
    with operator.use_ddf_backend(backend_override):
        torch.testing.assert_close(standardize_filters(taps), expected)


def test_ddf_layer_parameter_count_matches_paper():
    assert sum(parameter.numel() for parameter in DDF(64).parameters()) == 9429


@pytest.mark.parametrize("stage", ["fw_compiler", "bw_compiler"])
def test_failed_compilation_falls_back_to_eager_mode(stage, monkeypatch, caplog):
    def raise_compiler_error(*_):
        raise OSError("Python.h: No such file or directory")

    failing_compiler = aot_autograd(**{"fw_compiler": nop, "bw_compiler": nop} | {stage: raise_compiler_error})
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=failing_compiler))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    monkeypatch.setattr(operator, "find_spec", lambda _: True)
    monkeypatch.setattr(operator.shutil, "which", lambda _: True)
    backend, inputs = operator._get_cuda_backend.__wrapped__(), make_operands(5, 6)
    for _ in range(2):
        actual, expected = (torch.autograd.grad(apply(*inputs).sum(), inputs) for apply in (backend, apply_ddf_unfold))
        torch.testing.assert_close(actual, expected)
    assert sum("eager mode" in line for line in caplog.messages) == 1


def test_numba_kernels_run_without_writable_cache_directory(monkeypatch):
    monkeypatch.setattr("numba.core.caching.CacheImpl._locator_classes", [])
    monkeypatch.setattr(kernels, "_compile_loops", kernels._compile_loops.__wrapped__)
    torch.testing.assert_close(apply_ddf(*make_operands(3, 4)), apply_ddf_unfold(*make_operands(3, 4)))
