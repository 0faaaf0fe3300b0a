"""The perceptual loss of Eq. 1, whose feature extractor ψ is the first layers of a pretrained VGG-16."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from realatm.atomic_write import atomic_write
from realatm.errors import InputError
from realatm.restoration.modelfile import SHIPPED
from realatm.runtime import get_cache_directory

TIMM_MODEL_NAME = "vgg16.tv_in1k"
SHIPPED_CONV_COUNT = 4
"""The number of convolutions in the package's ``vgg.safetensors``."""
CONV_INDICES = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28)
"""The indices of the convolutions in VGG-16's ``features``. A difference of 3 implies a pooling layer in between."""
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _select_conv_weights(weights: dict[str, Tensor], conv_count: int) -> dict[str, Tensor]:
    """Return the entries of the first ``conv_count`` convolutions in ``weights``, or raise ``KeyError``."""
    keys = [f"features.{index}.{name}" for index in CONV_INDICES[:conv_count] for name in ("weight", "bias")]
    return {key: weights[key] for key in keys}


def get_vgg_weights_path(conv_count: int) -> Path:
    """Return the path of a file with the first ``conv_count`` convolutions: the shipped file, or a cached download."""
    if conv_count <= SHIPPED_CONV_COUNT:
        return SHIPPED / "vgg.safetensors"
    path = get_cache_directory() / f"{TIMM_MODEL_NAME}-{conv_count}.safetensors"
    try:
        _select_conv_weights(load_file(path), conv_count)
    except OSError, SafetensorError, KeyError:  # the file is missing or corrupt
        import timm

        try:
            weights = timm.create_model(TIMM_MODEL_NAME, pretrained=True).state_dict()
        except Exception as error:  # the hub client raises many exception types
            remedy = f"limit perceptual.layers to {SHIPPED_CONV_COUNT}, or set perceptual.weights to a local copy"
            raise InputError(f"cannot download timm/{TIMM_MODEL_NAME} ({type(error).__name__}); {remedy}") from error
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(save(_select_conv_weights(weights, conv_count)))
    return path


def _load_vgg_weights(path: Path, conv_count: int) -> dict[str, Tensor]:
    """Return the first ``conv_count`` convolutions' weights from ``path``, a safetensors file or its directory."""
    file_path = next(iter(sorted(path.glob("*.safetensors"))), path) if path.is_dir() else path
    try:
        return _select_conv_weights(load_file(file_path), conv_count)
    except (OSError, SafetensorError, KeyError) as error:
        remedy = f"set perceptual.weights to timm/{TIMM_MODEL_NAME}'s model.safetensors or its directory"
        raise InputError(f"{path} does not contain VGG-16's first {conv_count} convolutions; {remedy}") from error


class PerceptualLoss(nn.Module):
    """The mean squared distance between VGG-16 activations, averaged over ``layers``.

    Args:
        layers: The 1-based numbers of the convolutions whose activations are compared.
        weights: A safetensors file or its directory. The default is :func:`get_vgg_weights_path`.
        patch: The size in pixels of a center crop to which the loss is restricted. VGG costs several times as much
            as the generator, and the training crops are random already.
    """

    def __init__(self, layers: Sequence[int] = (3, 4), weights: str | None = None, patch: int | None = None) -> None:
        super().__init__()
        if not layers or not all(1 <= layer <= len(CONV_INDICES) for layer in layers):
            raise InputError(f"perceptual.layers is {list(layers)}; list convolutions from 1 to {len(CONV_INDICES)}")
        self.layers, self.patch_size, conv_count = tuple(layers), patch, max(layers)
        path = get_vgg_weights_path(conv_count) if weights is None else Path(str(weights)).expanduser()
        state = _load_vgg_weights(path, conv_count)
        # Non-persistent buffers are excluded from optimizers, checkpoints and model files.
        self.register_buffer("input_statistics", torch.tensor([IMAGENET_MEAN, IMAGENET_STD]), persistent=False)
        for layer, index in enumerate(CONV_INDICES[:conv_count], 1):
            weight = state[f"features.{index}.weight"].float().contiguous(memory_format=torch.channels_last)
            self.register_buffer(f"weight{layer}", weight, persistent=False)
            self.register_buffer(f"bias{layer}", state[f"features.{index}.bias"].float(), persistent=False)

    def extract_features(self, x: Tensor) -> list[Tensor]:
        """Return the post-ReLU activations at ``layers`` for the RGB images ``x``, ``(B, 3, H, W)`` in [0, 1].

        Each activation is ``(B, C, h, w)``, at the resolution of its layer.
        """
        if self.patch_size:
            top, left = (max(size - self.patch_size, 0) // 2 for size in x.shape[2:])
            x = x[..., top : top + self.patch_size, left : left + self.patch_size]
        mean, std = self.get_buffer("input_statistics")[..., None, None]
        x, activations = (x - mean) / std, []
        for layer in range(1, max(self.layers) + 1):
            if layer > 1 and CONV_INDICES[layer - 1] - CONV_INDICES[layer - 2] == 3:
                x = F.max_pool2d(x, 2)
            x = F.conv2d(x, self.get_buffer(f"weight{layer}"), self.get_buffer(f"bias{layer}"), padding=1).relu_()
            if layer in self.layers:
                activations.append(x)
        return activations

    def forward(self, x_hat: Tensor, x: Tensor) -> Tensor:
        """Return the scalar distance of ``x_hat`` from the ground truth ``x``, both ``(B, 3, H, W)`` in [0, 1]."""
        feature_pairs = zip(self.extract_features(x_hat), self.extract_features(x), strict=True)
        return torch.stack([F.mse_loss(actual.float(), target.float()) for actual, target in feature_pairs]).mean()
