"""Inference with a trained model: ``Restorer``, the sharpen and compose stages, tiling and ONNX export."""
