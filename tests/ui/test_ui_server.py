"""The server of ``realatm ui``: origin checks, workspace isolation, input validation and cleanup."""

import json
import shlex
import signal
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

import psutil
import pytest
from fixtures import get_cli_error, load_photo_crop, write_clip, write_frames
from server_fixtures import TIMEOUT_SECONDS, run_ui_server

from realatm.cli.arguments import build_parser
from realatm.media.sources import Source, find_single_source
from realatm.pipeline.restore import RestorationJob
from realatm.pipeline.selection import Selection
from realatm.ui import jobs
from realatm.ui.options import JobOptions
from realatm.ui.workspace import Scene

DEFAULT_OPTIONS = JobOptions(RestorationJob(), Selection())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("server")
    write_frames(root / "card" / "frames", [load_photo_crop(left=160 + n) for n in range(6)])
    write_clip(root / "card" / "clip.mp4")
    with run_ui_server(root / "temporary", root / "card") as server:
        yield server


def send_request(server, path, method="GET", body=None, headers=None, **fields):
    """Return the response's status code and body. A relative ``path`` refers to the initial workspace."""
    connection = HTTPConnection("127.0.0.1", server.port, timeout=TIMEOUT_SECONDS)
    path = path if path.startswith("/") else f"/workspaces/{server.workspace_key}/{path}"
    connection.request(method, f"{path}?{urlencode(fields)}", body, headers or {})
    with connection.getresponse() as response:
        content = response.read()
        return response.status, json.loads(content) if response.headers.get_content_subtype() == "json" else content


def test_server_listens_on_loopback_only(server):
    connections = psutil.Process(server.process.pid).net_connections()
    assert {connection.laddr.ip for connection in connections} == {"127.0.0.1"}


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "site.example"},
        {"Host": "localhost.site.example"},
        {"Host": "site.example", "Origin": "http://site.example", "Sec-Fetch-Site": "same-origin"},
        {"Origin": "https://site.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_cross_origin_requests_and_untrusted_hosts_are_rejected(server, headers):
    for method, path in [("GET", "/"), ("GET", "scenes/0/frame"), ("POST", "/workspaces")]:
        assert send_request(server, path, method)[0] == 200
        assert send_request(server, path, method, headers=headers)[0] in (400, 403)


def test_localhost_on_forwarded_port_is_accepted(server):
    assert send_request(server, "/", headers={"Host": "localhost:9000", "Origin": "http://localhost:9000"})[0] == 200


def test_directory_scenes_are_not_copied_and_require_workspace_key(server):
    assert [Path(name).name for name in send_request(server, "")[1]["scenes"]] == ["clip.mp4", "frames"]
    assert send_request(server, "scenes/1")[1]["lastMoment"] == pytest.approx(5 / 25)
    assert send_request(server, "scenes/1/frame", moment=0.2)[1].startswith(b"\x89PNG")
    assert not server.list_temporary_files()
    other_key = send_request(server, "/workspaces", "POST")[1]["key"]
    assert send_request(server, f"/workspaces/{other_key}/")[1]["scenes"] == []
    for path in (
        f"/workspaces/{other_key}/scenes/0/frame",
        "/workspaces/guess/",
        "/static/../server.py",
        "runs/0/result",
    ):
        assert send_request(server, path)[0] == 404


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"model": "other.safetensors"}, "unsupported model"),
        ({"format": "/../clip.mp4"}, "unsupported format"),
        ({"strength": "nan"}, "from 0 to 2"),
        ({"start": "-1"}, "of at least 0"),
        ({"x": 1, "y": 2}, "all four or none"),
        ({"x": 90, "y": 0, "width": 40, "height": 40}, "exceeds the 96x64 frame"),
    ],
)
def test_invalid_form_fields_return_422_with_cause(server, fields, expected_message):
    status, response = send_request(server, "scenes/0/previews", "POST", **fields)
    assert status == 422 and expected_message in response["error"]


@pytest.mark.parametrize("name", ["../clip.mp4", "..", "", "a\0.mp4", "long" * 99])
def test_upload_with_invalid_file_name_is_rejected(server, name):
    assert send_request(server, "scenes", "POST", b"content", name=name)[0] == 422
    assert not server.list_temporary_files()


def test_server_error_names_port_that_is_in_use(server):
    assert f"cannot listen on port {server.port}" in get_cli_error("ui", "--no-browser", "--port", server.port)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGHUP], ids=["interrupt", "closed terminal"])
def test_termination_during_job_deletes_temporary_files(tmp_path, signal_number):
    clip = write_clip(tmp_path / "clip.mp4", [load_photo_crop(left=160 + n % 50) for n in range(500)])
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may be run under nohup
    with run_ui_server(tmp_path / "temporary") as server:
        signal.signal(signal.SIGHUP, previous_handler)
        send_request(server, "scenes", "POST", clip.read_bytes(), name="clip.mp4")
        assert send_request(server, "scenes/0/runs", "POST")[0] == 200 and "clip.mp4" in server.list_temporary_files()
        server.process.send_signal(signal_number)
        assert server.process.wait(TIMEOUT_SECONDS) == 0
    assert not list(server.temporary_directory.glob("realatm-ui-*"))


@pytest.mark.parametrize("name", ["-o.mp4", "it's $(a) `b` <c>; d.mp4", "two\nlines.mp4"])
def test_shell_command_quotes_special_file_names(tmp_path, name):
    source = find_single_source(write_clip(tmp_path / name))
    fields = {"result": "still", "strength": "0.5", "start": "0.04", "model": "synatm"}
    command = DEFAULT_OPTIONS.with_fields(fields, source).format_command(source, Path(name))
    shell_output = subprocess.run(f"printf '%s\\0' {command}", shell=True, capture_output=True, text=True).stdout
    assert shell_output.split("\0")[:-1] == shlex.split(command)
    arguments = build_parser().parse_args(shlex.split(command)[1:])
    assert arguments.input == Path(name) and arguments.output.suffix == ".png"
    assert (arguments.still, arguments.amount, arguments.start, arguments.model) == (True, 0.5, 0.04, "synatm")


@pytest.mark.parametrize(("name", "timestamps_ms"), [("raw.h264", None), ("uneven.mkv", [0, 40, 80, 120, 900, 940])])
def test_last_timestamp_comes_from_last_decoded_frame(tmp_path, name, timestamps_ms):
    path = write_clip(tmp_path / name, [load_photo_crop(left=160 + n) for n in range(6)], timestamps_ms=timestamps_ms)
    assert Scene(find_single_source(path), path, Selection()).last_timestamp == pytest.approx(
        0.94 if timestamps_ms else 0.2
    )


def test_remaining_time_excludes_first_frame_latency(tmp_path, monkeypatch):
    job = jobs.Job(Source(tmp_path), DEFAULT_OPTIONS, tmp_path / "result.mp4")
    for completed_count, now in [(0, 0), (1, 30), (2, 32), (3, 34), (4, 36)]:
        monkeypatch.setattr(jobs, "monotonic", lambda now=now: now)
        job.update_progress(job.source, completed_count, 10)
    assert job.remaining_seconds == 12


def test_only_ui_command_requires_flask(tmp_path):
    script = """
import sys
sys.modules["flask"] = None
from realatm.cli import main
main(["restore", sys.argv[1], "--preview"])
assert "realatm.ui" not in sys.modules
main(["ui", "--no-browser"])
"""
    image_path = write_frames(tmp_path, [load_photo_crop()], "photo.png") / "photo.png"
    result = subprocess.run(
        [sys.executable, "-c", script, image_path], capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert result.stdout.endswith("photo_preview.png\n") and "[ui] extra" in result.stderr
