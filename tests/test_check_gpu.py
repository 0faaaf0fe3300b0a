"""The summary that ``make check-gpu`` prints for an issue report."""

import importlib

from fixtures import ROOT

STEP_OUTPUT = """\
FAILED tests/test_devices.py::test_fp16[/data/private/clip.mp4] - assert False
1 failed, 74 passed, 9 deselected in 20.24s
| --- | --- |
| `video`, 1080p | 41.2 frames/s | 0.03 | 1974 |
Test PSNR 18.63 to 19.64 dB, SSIM 0.338 to 0.340. Model: /data/private/run/model.safetensors
"""


def test_summary_lists_outcome_and_figures_without_paths(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    check_gpu = importlib.import_module("check_gpu")
    result = check_gpu.run_check(
        "Example", "-c", f"print({STEP_OUTPUT!r}); raise FileNotFoundError('/data/private/absent')"
    )
    assert result.figures == [
        "FAILED tests/test_devices.py::test_fp16",
        "1 failed, 74 passed, 9 deselected",
        "| `video`, 1080p | 41.2 frames/s | 0.03 | 1974 |",
        "Test PSNR 18.63 to 19.64 dB",
        "FileNotFoundError",
    ]
    summary = check_gpu.format_summary("cpu", [result])
    assert "\nFAILED in " in summary and "torch " in summary and result.figures[2] in summary
    assert "private" not in summary and str(ROOT) not in summary
