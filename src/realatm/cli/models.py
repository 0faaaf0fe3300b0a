"""The handlers of ``realatm adapt``, ``realatm export`` and ``realatm pack``."""

import re
import shutil
from argparse import Namespace
from pathlib import Path

from realatm.atomic_write import atomic_write, validate_output_path, validate_report_directory
from realatm.errors import InputError, require_extra
from realatm.restoration.modelfile import load_generator, locate_model
from realatm.runtime import keep_freed_memory


def run_adapt_command(arguments: Namespace) -> None:
    """Fine-tune a model on unlabeled input, and write the model file and a comparison image."""
    from realatm.adaptation.tuning import adapt_model
    from realatm.data.cache import create_temporary_cache

    keep_freed_memory()
    if not arguments.minutes > 0:
        raise InputError(f"--minutes is {arguments.minutes}; pass a positive number")
    comparison_path = arguments.output.with_name(f"{arguments.output.stem}_compare.png")
    for path in (arguments.output, comparison_path):
        validate_output_path(path, [arguments.input, locate_model(arguments.model or "video")], arguments.overwrite)
    # Unwritable outputs fail before training starts. The model matters most, so its inner context commits first.
    with (
        atomic_write(comparison_path, arguments.overwrite) as temporary_comparison_path,
        atomic_write(arguments.output, arguments.overwrite) as temporary_model_path,
        create_temporary_cache() as cache,  # so that no copy of the user's frames remains on disk
    ):
        summary = adapt_model(
            arguments.input,
            arguments.model,
            arguments.minutes,
            arguments.device,
            temporary_model_path,
            temporary_comparison_path,
            arguments.network,
            cache,
        )
    print(f"{summary}\nModel: {arguments.output}\nInput, before and after: {comparison_path}")


def run_export_command(arguments: Namespace) -> None:
    """Export a model's generator to an ONNX file."""
    require_extra("onnxscript", "onnx")
    require_extra("onnxruntime", "onnx")
    from realatm.restoration.export import export_onnx

    validate_output_path(arguments.output, [locate_model(arguments.model)], arguments.overwrite)
    with atomic_write(arguments.output, arguments.overwrite) as temporary_path:
        export_onnx(load_generator(arguments.model, arguments.network), temporary_path)
    print(arguments.output)


def run_pack_command(arguments: Namespace) -> None:
    """Write the VGG weights and a size-limited sample of each dataset, and print the overrides that select them."""
    from realatm.data.layouts import reject_paired_dataset
    from realatm.data.pack import pack_dataset
    from realatm.media.image.png import has_realatm_signature
    from realatm.training.perceptual import get_vgg_weights_path

    reject_paired_dataset(arguments.clean, "--clean")
    dataset_paths = {name: path for name in ("clean", "real") if (path := getattr(arguments, name))}
    validate_output_path(arguments.output, list(dataset_paths.values()), arguments.overwrite)
    replaceable_names = ("clean", "real", "vgg.safetensors") if (arguments.output / "vgg.safetensors").exists() else ()
    validate_report_directory(arguments.output, replaceable_names, arguments.overwrite)

    def is_packed_frame(path: Path) -> bool:
        """Return whether ``path`` is a frame that an earlier ``pack`` wrote, which ``--overwrite`` may delete."""
        name = path.relative_to(arguments.output.resolve()).as_posix()
        return bool(re.fullmatch(r"(clean|real)/\d{6}/\d{2}\.png", name)) and has_realatm_signature(path)

    with atomic_write(arguments.output, arguments.overwrite, is_outdated=is_packed_frame) as temporary_path:
        temporary_path.mkdir()
        shutil.copy(get_vgg_weights_path(4), temporary_path / "vgg.safetensors")
        available_bytes = arguments.megabytes * 10**6 - (temporary_path / "vgg.safetensors").stat().st_size
        for name, path in dataset_paths.items():
            pack_dataset(path, temporary_path / name, available_bytes // len(dataset_paths))
    overrides = [f"data.{name}={arguments.output / name}" for name in dataset_paths]
    print("Train with", *overrides, f"perceptual.weights={arguments.output / 'vgg.safetensors'}")
