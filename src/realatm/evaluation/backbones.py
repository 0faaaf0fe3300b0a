"""Loads the pretrained networks that compute image embeddings for identification."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from realatm.errors import InputError, require_extra
from realatm.imaging import resize_image

EmbeddingFunction = Callable[[Tensor], Tensor]
"""Maps RGB images ``(B, 3, H, W)`` in [0, 1] to embeddings ``(B, D)``. Both tensors are on the CPU."""


def _resize_images(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Return ``images``, ``(B, 3, H, W)`` in [0, 1], resized to ``size``, ``(height, width)`` in pixels."""
    return resize_image(images, size, "cubic", antialias=True).clamp(0, 1)


def _load_onnx_backbone(path: Path) -> EmbeddingFunction:
    """Return an ONNX model's embedding function, which runs on the CPU. Dynamic input sizes are 224 pixels."""
    require_extra("onnxruntime", "onnx")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
    model_input = session.get_inputs()[0]
    if len(model_input.shape) != 4 or model_input.shape[1] != 3:
        raise ValueError(f"input shape is {model_input.shape}, expected (B, 3, H, W)")
    height, width = (size if isinstance(size, int) else 224 for size in model_input.shape[2:])

    def embed_images(images: Tensor) -> Tensor:
        outputs = [
            session.run(None, {model_input.name: image[None].numpy()})[0]
            for image in _resize_images(images, (height, width))
        ]
        return torch.from_numpy(np.concatenate(outputs)).flatten(1)

    return embed_images


def _load_timm_backbone(name: str, device: torch.device) -> EmbeddingFunction:
    """Return a timm model's embedding function, which applies the model's input size and normalization."""
    import timm

    model = timm.create_model(name, pretrained=True, num_classes=0).eval().to(device)
    config = timm.data.resolve_model_data_config(model)
    mean, std = (torch.tensor(config[key])[:, None, None] for key in ("mean", "std"))
    return lambda images: model(((_resize_images(images, config["input_size"][1:]) - mean) / std).to(device)).cpu()


def _get_input_size(processor: Any) -> tuple[int, int]:
    """Return the ``(height, width)``, in pixels, of the images that a Hugging Face ``processor`` produces."""
    size = processor.crop_size if getattr(processor, "do_center_crop", False) else processor.size
    shortest_edge = size.get("shortest_edge")
    return size.get("height") or shortest_edge, size.get("width") or shortest_edge


def _load_transformers_backbone(name: str, device: torch.device) -> EmbeddingFunction:
    """Return a Hugging Face model's embedding function, which takes the class token or averages the features."""
    require_extra("transformers", "identify")
    from transformers import AutoImageProcessor, AutoModel

    processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    model = AutoModel.from_pretrained(name, trust_remote_code=False).eval().to(device)
    input_size = _get_input_size(processor)
    # Swin has no class token: its first token represents only the top left patch.
    has_class_token = any("cls_token" in key for key in model.state_dict())

    def embed_images(images: Tensor) -> Tensor:
        # The processor would center-crop, which removes a standing person's head and legs, so resize here instead.
        resized_images = list((_resize_images(images, input_size) * 255).round().byte())
        inputs = processor(resized_images, do_resize=False, do_center_crop=False, return_tensors="pt")
        pixel_values = inputs["pixel_values"].to(device)
        if hasattr(model, "vision_model"):  # a vision-language model, such as CLIP
            return model.vision_model(pixel_values).pooler_output.cpu()
        features = model(pixel_values).last_hidden_state  # the pooler is untrained in many checkpoints
        if features.ndim == 4:
            return features.mean((2, 3)).cpu()
        return (features[:, 0] if has_class_token else features.mean(1)).cpu()

    return embed_images


def load_backbone(name: str, device: torch.device) -> EmbeddingFunction:
    """Return the embedding function of a backbone.

    ``name`` is ``FILE.onnx`` (which receives RGB in [0, 1]), ``timm/NAME``, or a Hugging Face model name or directory.
    """
    try:
        if name.lower().endswith(".onnx"):
            return _load_onnx_backbone(Path(name))
        if name.startswith("timm/"):
            return _load_timm_backbone(name.removeprefix("timm/"), device)
        return _load_transformers_backbone(name, device)
    except InputError:
        raise
    except Exception as error:  # the three libraries and the hub client have no common exception type
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"cannot load --backbone {name} ({cause}); check the name and the network connection"
        ) from error
