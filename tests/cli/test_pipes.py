"""``restore`` with standard streams and named pipes as its input and output."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain

import numpy as np
import pytest
from fixtures import get_cli_error, measure_psnr, read_all_frames, run_cli, write_clip

from realatm import InputError
from realatm.pipeline.conversion import Conversion

RESTORE_COMMAND = [sys.executable, "-c", "from realatm.cli import main; main()", "restore", "-"]
FRAME_BYTES = len(b"FRAME\n") + 64 * 96 * 3 // 2  # one 96x64 yuv420p frame
TIMEOUT_SECONDS = 60


@pytest.fixture
def clip_path(tmp_path):
    return write_clip(tmp_path / "a.y4m", codec="rawvideo")


@pytest.fixture
def process_factory(tmp_path, model):
    """Return a function that starts ``restore -``. SIGALRM ends it after a timeout, so that a test cannot hang."""

    def configure_signals():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.alarm(TIMEOUT_SECONDS)

    def start_process(output):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*RESTORE_COMMAND, "-o", output, "--model", model, "--amount", "0"]
        return subprocess.Popen(command, cwd=tmp_path, preexec_fn=configure_signals, **pipes)

    return start_process


def test_each_frame_is_written_before_the_next_is_read(tmp_path, clip_path, process_factory):
    header, frames = clip_path.read_bytes().split(b"\n", 1)
    with process_factory("-") as process:
        process.stdin.write(header + b"\n")
        output_bytes = b""
        for offset in range(0, len(frames), FRAME_BYTES):
            process.stdin.write(frames[offset : offset + FRAME_BYTES])
            process.stdin.flush()
            output_bytes += (b"" if offset else process.stdout.readline()) + process.stdout.read(FRAME_BYTES)
        assert process.communicate()[0] == b"" and process.returncode == 0
    assert list(tmp_path.iterdir()) == [clip_path]
    (tmp_path / "b.y4m").write_bytes(output_bytes)
    frame_pairs = zip(read_all_frames(clip_path), read_all_frames(tmp_path / "b.y4m"), strict=True)
    assert min(measure_psnr(expected.pixels, actual.pixels) for expected, actual in frame_pairs) > 42


def test_closed_output_pipe_exits_without_error(clip_path, process_factory):
    with process_factory("-") as process:
        process.stdout.close()
        with suppress(BrokenPipeError):
            process.stdin.write(clip_path.read_bytes())
            process.stdin.close()
        stderr_text = process.stderr.read().decode()
    assert process.returncode == 0 and not any(word in stderr_text.lower() for word in ("error", "pipe", "realatm"))


@pytest.mark.parametrize(("suffix", "options"), [(".y4m", []), (".mkv", ["--codec", "ffv1"])])
def test_named_pipes_work_as_input_and_output(tmp_path, clip_path, model, suffix, options):
    input_path, output_path = tmp_path / "in", tmp_path / "out"
    os.mkfifo(input_path), os.mkfifo(output_path)
    with ThreadPoolExecutor() as executor:
        executor.submit(input_path.write_bytes, clip_path.read_bytes())
        output_future = executor.submit(output_path.read_bytes)
        run_cli("restore", input_path, "-o", output_path, "--model", model, "--amount", 0, "--start", 0.2, *options)
    (tmp_path / f"b{suffix}").write_bytes(output_future.result())
    frames = read_all_frames(tmp_path / f"b{suffix}")
    assert output_path.is_fifo() and len(frames) == 5
    assert measure_psnr(frames[0].pixels, read_all_frames(clip_path)[5].pixels) > 42


def test_second_read_of_pipe_and_partial_last_frame_are_errors(tmp_path, clip_path, model):
    def read_twice(frame_source, writer):
        assert not frame_source.is_rereadable
        writer.write_frames(chain(frame_source, frame_source))

    os.mkfifo(input_path := tmp_path / "in")
    with ThreadPoolExecutor() as executor:
        executor.submit(input_path.write_bytes, clip_path.read_bytes())
        with pytest.raises(InputError, match="cannot be read twice"):
            Conversion(read_twice).convert_input(input_path, tmp_path / "b.mp4")
        executor.submit(input_path.write_bytes, clip_path.read_bytes()[:-100])
        assert "last frame is partial" in get_cli_error(
            "restore", input_path, "-o", tmp_path / "b.mp4", "--model", model
        )


def test_y4m_output_repeats_frames_to_fill_timestamp_gaps(tmp_path, passthrough):
    input_path = write_clip(tmp_path / "a.mkv", timestamps_ms=[0, 40, 80, 120, 160, 200, 240, 400, 440, 480])
    frames = read_all_frames(passthrough(input_path, "b.y4m"))
    assert len(frames) == 13
    np.testing.assert_array_equal(frames[9].pixels, frames[6].pixels)
