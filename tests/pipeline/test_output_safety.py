"""Output causes no data loss or privacy leak: overwriting, result names, atomic writes and the recording location."""

import errno
import os
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from fixtures import VGG_PATH, get_cli_error, load_photo_crop, read_all_frames, run_cli, write_clip, write_frames
from PIL import Image
from PIL.ExifTags import IFD

from realatm import InputError
from realatm.atomic_write import atomic_write

PHOTO_NAMES = ("astronaut", "coffee", "chelsea")


@pytest.fixture
def passthrough_restore(model):
    """A function that runs ``realatm restore --amount 0 --overwrite`` from a source to a target."""

    def run_restore(source, target, *options):
        run_cli("restore", source, "-o", target, "--model", model, "--amount", 0, "--overwrite", *options)

    return run_restore


def list_names(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


def make_frames(count):
    return [load_photo_crop(left=160 + index) for index in range(count)]


def test_overwrite_deletes_only_superseded_frames(tmp_path, passthrough_restore, capsys):
    output_directory = tmp_path / "out"
    passthrough_restore(write_clip(tmp_path / "long.mkv"), output_directory)
    shutil.copy(output_directory / "000007.png", output_directory / "000700.png")
    for name in ("a.png", "000010.png"):
        passthrough_restore(write_frames(tmp_path / "photos", [load_photo_crop()], name) / name, output_directory)
    passthrough_restore(write_frames(tmp_path / "other", make_frames(3), "f{}.png"), output_directory)
    passthrough_restore(write_clip(tmp_path / "short.mkv", make_frames(2)), output_directory)
    expected = ["000000", "000001", "000010", "000700", "a", "f0", "f1", "f2"]
    assert list_names(output_directory) == [f"{stem}.png" for stem in expected]
    assert "kept 2 earlier results" in capsys.readouterr().err


def test_overwrite_preserves_another_clip_with_similar_names(tmp_path, passthrough_restore):
    for camera in ("cam1", "cam2"):
        passthrough_restore(write_frames(tmp_path / camera, make_frames(3), camera + "_{}.png"), tmp_path / "out")
    passthrough_restore(tmp_path / "cam2", tmp_path / "out", "--start", 0.08)
    assert list_names(tmp_path / "out") == ["cam1_0.png", "cam1_1.png", "cam1_2.png", "cam2_2.png"]


def test_pack_overwrite_preserves_restored_images(tmp_path, monkeypatch):
    monkeypatch.setattr("realatm.training.perceptual.get_vgg_weights_path", lambda *_: VGG_PATH)
    command = [
        "pack",
        "--clean",
        write_frames(tmp_path / "in", [load_photo_crop()]),
        "-o",
        tmp_path / "out",
        "--overwrite",
    ]
    run_cli(*command)
    write_frames(tmp_path / "out" / "clean", [load_photo_crop()], "a_restored.png")
    write_frames(tmp_path / "out" / "clean" / "000005", [load_photo_crop()], "00.png")
    run_cli(*command)
    assert list_names(tmp_path / "out" / "clean") == ["000000/00.png", "a_restored.png"]


def test_overwrite_does_not_write_through_a_directory_symlink(tmp_path, model):
    write_frames(tmp_path / "in", [load_photo_crop()], "a.png")
    input_directory = write_frames(tmp_path / "in" / "sub", [load_photo_crop()], "b.png")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "sub").symlink_to(input_directory)
    assert "sub" in get_cli_error("restore", tmp_path / "in", "-o", tmp_path / "out", "--overwrite", "--model", model)


@pytest.mark.parametrize(
    "expected_names",
    [
        {"a.jpg": "a.jpg.png", "a.png": "a.png", "b.jpg": "b.png"},
        {"A.jpg": "A.jpg.png", "a.bmp": "a.bmp.png", "a.jpg.tif": "a.jpg.tif.png"},
        {"a.jpg": "a.jpg.png", "a.png/b.jpg": "a.png/b.png"},
    ],
)
def test_result_name_includes_input_suffix_if_stems_collide(tmp_path, passthrough_restore, expected_names):
    for name, photo_name in zip(expected_names, PHOTO_NAMES, strict=False):
        write_frames((tmp_path / "in" / name).parent, [load_photo_crop(name=photo_name)], Path(name).name)
    for _ in range(2):
        passthrough_restore(tmp_path / "in", tmp_path / "out")
        assert list_names(tmp_path / "out") == sorted(expected_names.values())
    for input_name, result_name in expected_names.items():
        result, original = (
            read_all_frames(tmp_path / "out" / result_name)[0],
            read_all_frames(tmp_path / "in" / input_name)[0],
        )
        np.testing.assert_array_equal(result.pixels, original.pixels)


def test_result_names_are_unique_on_case_insensitive_file_systems(tmp_path, passthrough_restore):
    for name, photo_name in zip(("A.png", "a.png"), PHOTO_NAMES, strict=False):
        write_frames(tmp_path / "in", [load_photo_crop(name=photo_name)], name)
    passthrough_restore(tmp_path / "in", tmp_path / "out")
    assert len({name.casefold() for name in list_names(tmp_path / "out")}) == len(list_names(tmp_path / "in"))


def test_clips_with_equal_stems_keep_their_suffixes(tmp_path, passthrough_restore, capsys):
    for suffix in ("jpg", "png"):
        write_frames(tmp_path / "in" / "frames", make_frames(2), "f{}." + suffix)
    write_clip(tmp_path / "in" / "a.mkv", make_frames(2))
    write_clip(tmp_path / "in" / "a.flv", make_frames(3))
    passthrough_restore(tmp_path / "in", tmp_path / "out")
    assert list_names(tmp_path / "out" / "frames") == ["f0.jpg.png", "f0.png", "f1.jpg.png", "f1.png"]
    assert [len(read_all_frames(tmp_path / "out" / name)) for name in ("a.mkv", "a.flv.mkv")] == [2, 3]
    assert "named a.flv.mkv" in capsys.readouterr().err


@pytest.fixture(params=["hard links", "renameat2", "rename"])
def file_system(request, monkeypatch):
    def reject_link(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    if request.param != "hard links":
        monkeypatch.setattr(os, "link", reject_link)
    if request.param == "rename":
        monkeypatch.setattr("realatm.renaming._rename_noreplace", lambda *_: False)


def write_result(path, text):
    """Write a file if ``path`` has a suffix, and otherwise a directory of three files."""
    for file in [path] if path.suffix else [path / f"{index}.txt" for index in range(3)]:
        file.parent.mkdir(exist_ok=True)
        file.write_text(text)


def read_result(path):
    return [file.read_text() for file in ([path] if path.suffix else path.iterdir())]


@pytest.mark.usefixtures("file_system")
@pytest.mark.parametrize("name", ["out.txt", "out"])
def test_atomic_write_does_not_create_target_before_rename(tmp_path, monkeypatch, name):
    def check_rename(source, target, rename=os.rename):
        assert not Path(target).exists()
        rename(source, target)

    monkeypatch.setattr(os, "replace", check_rename)
    monkeypatch.setattr(os, "rename", check_rename)
    with atomic_write(tmp_path / name, overwrite=False) as temporary_path:
        write_result(temporary_path, "new")
    assert set(read_result(tmp_path / name)) == {"new"} and list(tmp_path.iterdir()) == [tmp_path / name]


@pytest.mark.usefixtures("file_system")
@pytest.mark.parametrize("name", ["out.txt", "out"])
def test_concurrently_created_target_is_not_replaced(tmp_path, name):
    with pytest.raises(InputError, match="out_2"), atomic_write(tmp_path / name, overwrite=False) as temporary_path:
        write_result(temporary_path, "new")
        write_result(tmp_path / name, "other")
    assert set(read_result(tmp_path / name)) == {"other"}
    assert set(read_result(tmp_path / name.replace("out", "out_2"))) == {"new"}


@pytest.mark.parametrize(("name", "open_name"), [("out.txt", "out.txt"), ("out", "out/1.txt")])
def test_locked_target_on_windows_preserves_both_versions(tmp_path, monkeypatch, name, open_name):
    def replace_unless_open(source, target, replace=os.replace):
        if tmp_path / open_name in (Path(source), Path(target)):
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    write_result(tmp_path / name, "old")
    file_count = len(read_result(tmp_path / name))
    monkeypatch.setattr(os, "replace", replace_unless_open)
    with pytest.raises(InputError, match=r"cannot replace.*out_2"), atomic_write(tmp_path / name) as temporary_path:
        write_result(temporary_path, "new")
    assert read_result(tmp_path / name) == ["old"] * file_count
    assert read_result(tmp_path / name.replace("out", "out_2")) == ["new"] * file_count


@pytest.fixture
def geotagged_image(tmp_path):
    exif = Image.Exif()
    exif[IFD.GPSInfo] = {1: "N", 2: (12.0, 34.0, 56.0), 3: "E", 4: (65.0, 43.0, 21.0)}
    Image.fromarray(load_photo_crop()).save(tmp_path / "geotagged.jpg", exif=exif)
    return tmp_path / "geotagged.jpg"


@pytest.mark.parametrize("keep_location", [False, True])
@pytest.mark.parametrize("command", [["restore"], ["restore", "--still"], ["restore", "--compare"], ["simulate"]])
def test_image_location_is_copied_only_on_request(tmp_path, geotagged_image, model, capsys, command, keep_location):
    options = ["--model", model] * (command[0] == "restore") + ["--keep-location"] * keep_location
    run_cli(*command, geotagged_image, "-o", tmp_path / "out.jpg", *options)
    with Image.open(tmp_path / "out.jpg") as image:
        assert bool(image.getexif().get_ifd(IFD.GPSInfo)) == keep_location
    assert ("the recording location" in capsys.readouterr().err) != keep_location


@pytest.mark.parametrize(
    "arguments", [["out.mp4"], ["out.png", "--preview"], ["out.png", "--still", "--verify"], ["out.tif"]]
)
def test_video_location_is_removed_and_reported(tmp_path, passthrough_restore, capsys, arguments):
    source = write_clip(tmp_path / "geotagged.mp4", metadata={"location": "+12.3456+065.4321/"})
    passthrough_restore(source, tmp_path / arguments[0], *arguments[1:])
    assert "the recording location" in capsys.readouterr().err
    assert b"loci" in source.read_bytes() and b"loci" not in (tmp_path / arguments[0]).read_bytes()


@pytest.mark.parametrize("keep_location", [False, True])
def test_ui_job_copies_location_only_with_keep_location(tmp_path, geotagged_image, model, keep_location):
    from realatm.media.sources import find_single_source
    from realatm.pipeline.restore import RestorationJob
    from realatm.pipeline.selection import Selection
    from realatm.ui.jobs import Job
    from realatm.ui.options import JobOptions

    source = find_single_source(geotagged_image)
    defaults = JobOptions(RestorationJob(str(model)), Selection(), keep_location=keep_location)
    options = defaults.with_fields({"model": str(model)}, source)
    Job(source, options, tmp_path / "run" / "out.jpg")()
    with Image.open(tmp_path / "run" / "out.jpg") as image:
        assert bool(image.getexif().get_ifd(IFD.GPSInfo)) == keep_location
    assert ("--keep-location" in options.format_command(source, geotagged_image)) == keep_location


def test_preview_sheet_has_square_pixels(tmp_path, passthrough_restore):
    for name, pixel_aspect in (("square", Fraction(1)), ("wide", Fraction(2))):
        source = write_clip(tmp_path / f"{name}.mp4", [load_photo_crop(64, 192)] * 2, sample_aspect_ratio=pixel_aspect)
        passthrough_restore(source, tmp_path / f"{name}.png", "--preview")
    square_width, wide_width = (
        read_all_frames(tmp_path / f"{name}.png")[0].pixels.shape[1] for name in ("square", "wide")
    )
    assert wide_width == square_width + 3 * 192


@pytest.mark.parametrize(("model_name", "is_fused"), [("video", True), ("realatm", False)])
def test_fusing_photo_burst_as_clip_prints_warning(tmp_path, capsys, model_name, is_fused):
    run_cli("restore", write_frames(tmp_path / "burst", make_frames(3), "DSC_{}.jpg"), "--model", model_name)
    assert ("3 images of one scene were fused" in capsys.readouterr().err) == is_fused
