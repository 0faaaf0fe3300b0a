"""Signals and stream failures during a command: a pipe's recording is finalized, and other outputs are removed."""

import os
import pty
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from fixtures import add_turbulence, get_cli_error, load_photo_crop, read_all_frames, write_clip

RESTORE_COMMAND = [sys.executable, "-c", "from realatm.cli import main; main()", "restore"]
FRAME_COUNT = 12
TIMEOUT_SECONDS = 120


@pytest.fixture(scope="module")
def stream_bytes(tmp_path_factory):
    path = tmp_path_factory.mktemp("stream") / "a.y4m"
    return write_clip(path, add_turbulence([load_photo_crop()] * FRAME_COUNT), codec="rawvideo").read_bytes()


@pytest.fixture
def process_factory(tmp_path):
    """Return a function that starts ``restore`` in a subprocess, which is killed at teardown or after a timeout."""
    with ExitStack() as stack:

        def start_process(*arguments, sighup_handler=signal.SIG_DFL, **streams):
            def configure_signals():
                signal.signal(signal.SIGHUP, sighup_handler)
                signal.alarm(TIMEOUT_SECONDS)

            streams = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
            command = [*RESTORE_COMMAND, *arguments]
            process = subprocess.Popen(command, cwd=tmp_path, preexec_fn=configure_signals, **streams)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start_process


def send_bytes(pipe, data):
    """Write more than a pipe's capacity, so that the command has started to read when this returns."""
    assert len(data) > 1 << 16
    pipe.write(data)
    pipe.flush()


@pytest.mark.parametrize(
    ("signal_number", "arguments", "partial_frame", "expected_count"),
    [
        (signal.SIGINT, ["out.mp4"], b"FRAME\nabc", FRAME_COUNT),
        (signal.SIGTERM, ["out.tif"], b"", FRAME_COUNT),
        (signal.SIGINT, ["out.png", "--still", "--verify"], b"FRAME\nabc", 1),
    ],
)
def test_termination_signal_finalizes_recording_from_stdin(
    tmp_path, process_factory, stream_bytes, signal_number, arguments, partial_frame, expected_count
):
    process = process_factory("-", "-o", *arguments)
    send_bytes(process.stdin, stream_bytes + partial_frame)
    process.send_signal(signal_number)
    assert process.wait() == 128 + signal_number
    assert len(read_all_frames(tmp_path / arguments[0])) == expected_count and not list(tmp_path.glob(".partial*"))
    assert (tmp_path / "out_check.png").exists() == ("--verify" in arguments)
    assert b"has the frames received so far" in process.stderr.read()


def test_sighup_finalizes_named_pipe_recording_after_terminal_closes(tmp_path, process_factory, stream_bytes):
    os.mkfifo(tmp_path / "in")
    controller, terminal = pty.openpty()
    process = process_factory("in", "-o", "out", stdout=terminal, stderr=terminal)
    os.close(terminal)
    with (tmp_path / "in").open("wb") as pipe:
        send_bytes(pipe, stream_bytes)
        os.close(controller)
        for _ in range(2):  # the kernel sends one, and the shell another
            process.send_signal(signal.SIGHUP)
            time.sleep(0.01)
        assert process.wait() == 128 + signal.SIGHUP
    assert len(list((tmp_path / "out").iterdir())) == FRAME_COUNT


def test_recording_continues_if_sighup_is_ignored(tmp_path, process_factory, stream_bytes):
    process = process_factory("-", "-o", "out.mkv", "--model", "realatm", sighup_handler=signal.SIG_IGN)
    send_bytes(process.stdin, stream_bytes[:-100])
    process.send_signal(signal.SIGHUP)
    process.communicate(stream_bytes[-100:])
    assert process.returncode == 0 and len(read_all_frames(tmp_path / "out.mkv")) == FRAME_COUNT


def test_sighup_removes_staging_directory(tmp_path, process_factory):
    input_path = write_clip(tmp_path / "a.mp4", [load_photo_crop(128, 128)] * 1000)
    process = process_factory(input_path, "-o", "out.mp4", "--model", "realatm")
    while process.poll() is None and not list(tmp_path.glob(".partial*/new/*")):
        time.sleep(0.02)
    process.send_signal(signal.SIGHUP)
    assert process.wait() == 128 + signal.SIGHUP and list(tmp_path.iterdir()) == [input_path]


def test_complete_frames_of_truncated_stream_are_written(tmp_path, stream_bytes):
    os.mkfifo(tmp_path / "in")
    with ThreadPoolExecutor() as executor:
        executor.submit((tmp_path / "in").write_bytes, stream_bytes[:-100])
        message = get_cli_error("restore", tmp_path / "in", "-o", tmp_path / "out.mp4")
    assert "last frame is partial" in message and "out.mp4" in message
    assert len(read_all_frames(tmp_path / "out.mp4")) == FRAME_COUNT - 1
