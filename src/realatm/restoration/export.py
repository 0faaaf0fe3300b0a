"""ONNX export, with dynamic batch size, height and width."""

import logging
import warnings
from pathlib import Path

import onnxruntime
import torch
from onnxscript import ir
from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from realatm.atomic_write import atomic_write
from realatm.errors import InputError
from realatm.imaging import blur_image
from realatm.networks import CONDITIONED_CHANNEL_COUNT, BaseGenerator
from realatm.networks.ddf import apply_ddf_shifted, use_ddf_backend
from realatm.restoration.tiling import pad_to_multiple

ONNX_OUTPUT_TOLERANCE = 2e-3  # the absolute tolerance between the graph's and the model's outputs, which are in [0, 1]


class _PaddedGenerator(nn.Module):
    """Wraps ``generator`` for any input size: pads the input, then crops and clamps the output."""

    def __init__(self, generator: BaseGenerator) -> None:
        super().__init__()
        self.generator = generator

    def forward(self, y: Tensor) -> Tensor:
        """Return RGB ``(B, 3, H, W)`` in [0, 1] for ``y``, of any height and width.

        ``y`` is RGB ``(B, 3, H, W)`` in [0, 1], or the ``(B, 9, H, W)`` channels of ``networks.conditioning``.
        """
        height, width = y.shape[2:]
        padded_y, top, left = pad_to_multiple(y, self.generator.multiple)
        return self.generator(padded_y)[..., top : top + height, left : left + width].clamp(0, 1)


def export_onnx(generator: BaseGenerator, path: Path) -> None:
    """Write ``generator`` to ``path`` as an ONNX graph, and verify the graph on a random input.

    Raise ``InputError`` if its output differs from that of ``generator`` by more than ``ONNX_OUTPUT_TOLERANCE``.
    The input ``y`` is float32 RGB ``(B, 3, H, W)`` in [0, 1], or for a temporal generator the ``(B, 9, H, W)``
    channels of ``networks.conditioning``. The output ``x_hat`` is RGB ``(B, 3, H, W)`` in [0, 1].
    """
    # The example is blurred because a model hardly changes white noise, so even an identity graph would match.
    example = blur_image(torch.rand(2, CONDITIONED_CHANNEL_COUNT if generator.temporal else 3, 37, 50), 1.0)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with (
        atomic_write(path) as temporary_path,
        use_ddf_backend(apply_ddf_shifted),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.onnx.export(
            _PaddedGenerator(generator).eval(),
            (example,),
            temporary_path,
            input_names=["y"],
            output_names=["x_hat"],
            dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
            external_data=False,
            verbose=False,
        )
        # Each node has a stack trace in its metadata, which would leak local file paths.
        ir.save(ClearMetadataAndDocStringPass()(ir.load(temporary_path)).model, temporary_path)
        # Some versions of the exporter write a valid graph that computes a wrong result.
        onnxruntime.disable_telemetry_events()
        (result,) = onnxruntime.InferenceSession(temporary_path).run(None, {"y": example.numpy()})
        actual_output, expected_output = torch.from_numpy(result), _PaddedGenerator(generator)(example)
        if not torch.allclose(actual_output, expected_output, atol=ONNX_OUTPUT_TOLERANCE):
            max_error = (actual_output - expected_output).abs().max().item()
            raise InputError(
                f"the exported graph does not match the model: their outputs differ by up to {max_error:.2g}, and the "
                f"tolerance is {ONNX_OUTPUT_TOLERANCE:g}; upgrade onnxscript and onnxruntime"
            )
