"""The examples in the manual, the help texts and the notebooks run."""

import re
import shlex
import subprocess

import nbformat
import pytest
from fixtures import (
    ROOT,
    TINY_RUN_OVERRIDES,
    add_turbulence,
    compose_config,
    load_photo_crop,
    run_cli,
    write_clip,
    write_frames,
)
from nbclient import NotebookClient

from realatm.cli.arguments import build_parser
from realatm.train import run_training


def parse_shell_commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)
    return [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]


@pytest.mark.parametrize("page", ["README.md", "docs/tasks.md"])
def test_documented_commands_exit_successfully(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pyiqa.archs.brisque_arch.load_file_from_url", lambda *_, **__: str(tmp_path / "absent"))
    monkeypatch.setattr("realatm.adaptation.camera_matching.CANDIDATE_COUNT", 8)
    clip = add_turbulence([load_photo_crop(96, 96)] * 12)
    write_frames(tmp_path / "photos", [load_photo_crop(96, 96)], "photo.png")
    write_frames(tmp_path, clip[:1], "photo.jpg")
    write_frames(tmp_path / "footage", clip)
    for name in ("clip.mp4", "moon.avi"):
        write_clip(tmp_path / name, clip)
    for index, (program, *arguments) in enumerate(parse_shell_commands(page)):
        if program == "realatm" and (
            arguments[0] == "ui" or "--crop" in arguments
        ):  # ui blocks, and the crop needs a larger frame
            build_parser().parse_args(arguments)
        elif program == "realatm":
            run_cli(*arguments, *["--minutes", "0.01"] * (arguments[0] == "adapt"))
            assert "-o" not in arguments or (tmp_path / arguments[arguments.index("-o") + 1]).exists()
        elif program == "python":
            assert arguments[:2] == ["-m", "src.train"]
            run_training(compose_config(*arguments[2:], *TINY_RUN_OVERRIDES), tmp_path / f"run{index}")
        elif program == "make":  # these install or take minutes, so only their recipes are checked
            subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True)
        else:
            assert program in ("pip", "source", "ffmpeg")
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S):
        exec(block, {"frames": clip, "image": clip[0]})


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_documentation_links_and_anchors_resolve(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text("utf-8"))
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], anchor


def test_documented_simulator_example_runs_without_error():
    (block,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/simulator.md").read_text("utf-8"), re.S)
    exec(block, names := {})
    assert names["x"].grad.any() and len(names["clip"]) == 8


@pytest.mark.parametrize("name", re.findall(r"^    ([a-z]+)", build_parser().format_help(), re.M))
def test_help_example_of_each_command_parses(name, capsys):
    with pytest.raises(SystemExit):
        run_cli(name, "--help")
    _, *arguments = shlex.split(capsys.readouterr().out.partition("Example:")[2])
    assert build_parser().parse_args(arguments).command == name


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_run_without_error(path, tmp_path):
    notebook = nbformat.read(path, 4)
    # BRISQUE's model would come from the hub, and tests stay offline.
    offline = "import pyiqa.archs.brisque_arch as b; b.load_file_from_url = lambda *_, **__: 'absent'"
    if "evaluate" in path.read_text():
        notebook.cells.insert(0, nbformat.v4.new_code_cell(offline))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert any({"image/png", "text/html"} & set(output.get("data", {})) for output in notebook.cells[-1].outputs)
