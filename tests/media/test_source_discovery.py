"""Sorting the files of a directory and grouping them into sources."""

import av
from fixtures import get_cli_error, load_photo_crop, run_cli, write_clip, write_frames

from realatm.media.sources import find_sources


def test_frame_files_are_sorted_naturally_ignoring_case_and_non_image_files(tmp_path):
    write_frames(tmp_path, [load_photo_crop(left=160 + offset) for offset in range(12)], "é, a=b {}.jpg")
    (tmp_path / "é, a=b 3.jpg").rename(tmp_path / "é, a=b 3.JPG")
    for file_name in (".DS_Store", "._é, a=b 1.jpg", "Thumbs.db", "notes.txt"):
        (tmp_path / file_name).write_text("not an image")
    (source,) = find_sources(tmp_path)
    assert [int(file.stem.split()[-1]) for file in source.files] == list(range(12))


def test_unrelated_numbered_images_and_videos_are_separate_sources(tmp_path, model):
    images = [load_photo_crop(name=name) for name in ("astronaut", "coffee", "chelsea")]
    input_directory, output_directory = write_frames(tmp_path / "input", images, "IMG_{}.jpg"), tmp_path / "output"
    write_clip(input_directory / "a.mp4")
    write_clip(input_directory / "b.mov")
    assert "5 separate scenes" in get_cli_error("restore", input_directory, "-o", tmp_path / "a.mp4", "--model", model)
    run_cli("restore", input_directory, "-o", output_directory, "--model", model)
    expected_names = ["IMG_0.png", "IMG_1.png", "IMG_2.png", "a.mp4", "b.mov"]
    assert sorted(path.name for path in output_directory.iterdir()) == expected_names
    with av.open(output_directory / "b.mov") as container:
        assert container.streams.video[0].frames == 10
