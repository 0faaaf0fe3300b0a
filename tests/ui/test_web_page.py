"""End-to-end tests of the web page, in headless Chromium against a ``realatm ui`` subprocess."""

import base64
import io
import os
import re
import shlex
import shutil

import numpy as np
import pytest
from fixtures import add_turbulence, get_cli_error, load_photo_crop, read_all_frames, run_cli, write_clip, write_frames
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from server_fixtures import TIMEOUT_SECONDS, run_ui_server

from realatm.cli.arguments import build_parser

UNSAFE_FILE_NAME = "<img src=x> it's $HOME.avi"
expect.set_options(timeout=TIMEOUT_SECONDS * 1000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("no Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def turbulent_frames():
    return add_turbulence([load_photo_crop(96, 128)] * 14, strength=2.5)


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory, turbulent_frames):
    root = tmp_path_factory.mktemp("page")
    with run_ui_server(root / "temporary", write_clip(root / "named.mp4", turbulent_frames)) as server:
        yield server


@pytest.fixture
def page(browser, server):
    """A page with an empty workspace. Teardown asserts that no request left the origin and that no script failed."""
    origin = f"http://127.0.0.1:{server.port}/"
    requests, errors = [], []
    with browser.new_context(viewport={"width": 1366, "height": 768}) as context:
        context.set_default_timeout(TIMEOUT_SECONDS * 1000)
        context.on("request", lambda request: requests.append(request.url))
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        assert "default-src 'self'" in page.goto(origin).headers["content-security-policy"]
        yield page
    assert requests and all(url.startswith(origin) for url in requests)
    assert not errors


def upload_with_file_chooser(page, path):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Open a file").click()
    chooser.value.set_files(path)


def drop_file(page, path):
    """Dispatch a drag-and-drop event that carries the file at ``path``."""
    transfer = page.evaluate_handle(
        """([name, bytes]) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], name));
            return transfer;
        }""",
        [path.name, list(path.read_bytes())],
    )
    page.dispatch_event("body", "drop", {"dataTransfer": transfer})


def wait_for_preview(page):
    expect(page.locator("#status")).to_contain_text("The full run")


def read_canvas_pixels(page):
    """Return the comparison canvas as a uint8 ``(H, W, 3)`` array."""
    data_url = page.locator("#comparison").evaluate("canvas => canvas.toDataURL()")
    return np.array(Image.open(io.BytesIO(base64.b64decode(data_url.partition(",")[2]))).convert("RGB"))


def restore_and_download(page, directory):
    """Click Restore, download the output into ``directory``, and return its path."""
    page.get_by_role("button", name="Restore").click()
    with page.expect_download() as download:
        page.get_by_role("link", name="Save").click()
    output_path = directory / f"saved {download.value.suggested_filename}"
    download.value.save_as(output_path)
    return output_path


def run_displayed_command(page):
    """Run the shell command that the page displays, and return the pixels of its output frames."""
    program, *arguments = shlex.split(page.locator("#command").text_content())
    assert program == "realatm"
    run_cli(*arguments)
    return [frame.pixels for frame in read_all_frames(build_parser().parse_args(arguments).output)]


def test_downloaded_clip_matches_preview_and_shell_command_output(page, turbulent_frames, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    upload_with_file_chooser(
        page, write_clip(tmp_path / UNSAFE_FILE_NAME, turbulent_frames, "ffv1", "bgr0")
    )  # browsers cannot decode FFV1
    wait_for_preview(page)
    expect(page.get_by_label("Footage", exact=True)).to_have_text(UNSAFE_FILE_NAME)

    box = page.locator("#frame").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 7 / 8, box["y"] + box["height"] * 3 / 4)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 8, box["y"] + box["height"] / 12)
    page.mouse.up()
    for frame_index, button in (("2", "Start here"), ("11", "End here")):
        page.locator("#scrubber").fill(frame_index)
        page.get_by_role("button", name=button).click()
    page.locator("#scrubber").fill("5")
    wait_for_preview(page)
    expect(page.locator("#status")).to_have_text(re.compile("1 shot.*gives this picture"))

    preview_requests = []
    page.on("request", lambda request: request.method == "POST" and preview_requests.append(request.url))
    page.get_by_label("Strength").fill("1.5")
    expect(page.locator("#viewer")).to_have_attribute("data-strength", "1.5")
    expect(page.locator("#command")).to_contain_text("--start 0.08 --end 0.48 --crop 16,8,96,64 --amount 1.5")
    assert not preview_requests
    page.get_by_label("Divider").fill("100")
    assert np.array_equal(read_canvas_pixels(page), turbulent_frames[5][8:72, 16:112])
    page.get_by_label("Divider").fill("0")
    previewed_frame = read_canvas_pixels(page)
    assert page.locator("#comparison").bounding_box()["width"] == 96

    page.get_by_label("Play the loop").check()
    looped_frames = set()
    for _ in range(10_000):
        looped_frames.add(read_canvas_pixels(page).tobytes())
        if len(looped_frames) == 3:
            break

    downloaded = [frame.pixels for frame in read_all_frames(restore_and_download(page, tmp_path))]
    assert len(downloaded) == 10 and np.array_equal(downloaded[3], previewed_frame)
    assert len(looped_frames) == 3 and looped_frames <= {pixels.tobytes() for pixels in downloaded}
    assert np.array_equal(downloaded, run_displayed_command(page))
    expect(page.locator("#jobs .notes")).to_contain_text(f"{UNSAFE_FILE_NAME}: 1 shot")
    assert not page.locator("img").count() and "realatm-ui-" not in page.locator("body").inner_text()


def test_still_job_for_command_line_input_persists_after_page_reload(page, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expect(page.get_by_text("What you named on the command line")).to_be_visible()
    page.goto(server.url)
    wait_for_preview(page)
    page.get_by_label("Result").select_option("still")
    expect(page.locator("#status")).to_contain_text("of 14 frames")
    expect(page.locator("#command")).to_contain_text("--still")
    page.get_by_label("Check two halves").check()
    expect(page.locator("#status")).to_contain_text("Red marks detail")
    assert page.locator("#comparison").evaluate("canvas => canvas.height") > 2 * 96
    (downloaded,) = read_all_frames(restore_and_download(page, tmp_path))
    assert downloaded.pixels.dtype == np.uint16 and np.array_equal([downloaded.pixels], run_displayed_command(page))
    assert "named.mp4" not in server.list_temporary_files()
    page.reload()
    expect(page.get_by_role("link", name="Save")).to_be_visible()


def test_cancelled_job_leaves_no_files(page, server, turbulent_frames, tmp_path):
    upload_with_file_chooser(
        page, write_clip(tmp_path / "long.mp4", turbulent_frames * 200, encoder={"preset": "ultrafast", "crf": "25"})
    )
    wait_for_preview(page)
    initial_files = server.list_temporary_files()
    page.get_by_role("button", name="Restore").click()
    expect(page.locator("#jobs .state")).to_have_text(re.compile(r"Frame \d+ of 2800, about .* left"))
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#jobs .state")).to_contain_text("Cancelled")
    expect(page.get_by_role("button", name="Restore")).to_be_enabled()
    assert server.list_temporary_files() == initial_files and not list(server.temporary_directory.rglob(".partial-*"))


def test_page_shows_cli_error_for_invalid_upload_and_recovers(page, server, turbulent_frames, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in (("<b>bad.mp4", b"no video" * 40), ("empty.png", b"")):
        (tmp_path / name).write_bytes(content)
        drop_file(page, tmp_path / name)
        expect(page.get_by_role("alert")).to_have_text(get_cli_error("restore", name))
        assert name not in server.list_temporary_files()
    drop_file(page, write_frames(tmp_path, turbulent_frames[:1], "photo.tif") / "photo.tif")
    wait_for_preview(page)
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.locator("#scrubber")).to_be_hidden()
    (downloaded,) = read_all_frames(restore_and_download(page, tmp_path))
    assert np.array_equal([downloaded.pixels], run_displayed_command(page))
