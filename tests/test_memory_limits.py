"""Memory limits from cgroups and rlimits, and the reporting of allocation failures."""

import subprocess
import sys

import av
import cv2
import numpy as np
import psutil
import pytest
import torch
from fixtures import (
    get_cli_error,
    load_photo_crop,
    write_clip,
    write_frames,
)

from realatm import InputError, Restorer, memory
from realatm.devices import MemoryBudget
from realatm.restoration import inference

linux_only = pytest.mark.skipif(not psutil.LINUX, reason="needs Linux's resource limits")
MB = 10**6


@pytest.fixture(params=[1, 2], ids=["cgroup_v1", "cgroup_v2"])
def cgroup_limit_setter(request, tmp_path, monkeypatch):
    """Return a function that sets a limit on the parent of the process's cgroup, which has none itself."""
    is_v1, root = request.param == 1, tmp_path / "cgroup"
    parent = root / "memory" / "job" if is_v1 else root / "job"
    (parent / "step").mkdir(parents=True)
    (root / "self").write_text("5:cpu:/\n4:memory:/job/step\n0::/\n" if is_v1 else "0::/job/step\n")
    monkeypatch.setattr(memory, "PROCESS_CGROUP_FILE", root / "self")
    monkeypatch.setattr(memory, "CGROUP_ROOT", root)

    def set_limit(limit, usage, page_cache=0):
        prefix = "total_" if is_v1 else ""
        for directory, value in ((parent, limit), (parent / "step", 2**63 - 4096 if is_v1 else "max")):
            (directory / ("memory.limit_in_bytes" if is_v1 else "memory.max")).write_text(f"{value}\n")
            (directory / ("memory.usage_in_bytes" if is_v1 else "memory.current")).write_text(f"{usage}\n")
            statistics = f"{prefix}active_file {page_cache // 2}\n{prefix}inactive_file {page_cache // 2}\nshmem 7\n"
            (directory / "memory.stat").write_text(statistics)

    return set_limit


@pytest.mark.parametrize("options", [[], ["--still"]])
def test_clip_exceeding_cgroup_memory_limit_is_rejected(cgroup_limit_setter, tmp_path, options):
    cgroup_limit_setter(900 * MB, 899 * MB)
    message = get_cli_error("restore", write_clip(tmp_path / "clip.mp4"), "--device", "cpu", *options)
    assert "fusing 96x64 frames" in message and "--crop" in message
    assert not list(tmp_path.glob("*restored*"))


@pytest.mark.parametrize(("name", "options"), [("frame0.png", []), ("frame0.png", ["--still"]), ("", [])])
def test_frame_exceeding_cgroup_memory_limit_is_rejected(cgroup_limit_setter, tmp_path, name, options):
    cgroup_limit_setter(900 * MB, 700 * MB)
    directory = write_frames(
        tmp_path / "images", [cv2.resize(load_photo_crop(left=left), (2000, 1500)) for left in (0, 9)]
    )
    message = get_cli_error("restore", directory / name, "--device", "cpu", "--model", "realatm", *options)
    assert "2000x1500 frame needs 0.4 GB, and cpu has 0.2 GB free" in message


def test_unfusable_clip_exceeding_cgroup_memory_limit_is_rejected(cgroup_limit_setter):
    cgroup_limit_setter(900 * MB, 700 * MB)
    with pytest.raises(InputError, match="2000x1500 frame needs"):
        next(Restorer.load("video", "cpu").stream([cv2.resize(load_photo_crop(), (2000, 1500))]))


def test_page_cache_counts_as_available_memory(cgroup_limit_setter):
    cgroup_limit_setter(900 * MB, 899 * MB, page_cache=200 * MB)
    assert memory.get_available_host_memory() == 201 * MB


def test_memory_budget_includes_memory_already_allocated_by_job(cgroup_limit_setter):
    budget = MemoryBudget(torch.device("cpu"))
    cgroup_limit_setter(900 * MB, 600 * MB)
    budget.validate_allocation(250 * MB, "first shot", "crop")
    cgroup_limit_setter(900 * MB, 850 * MB)
    budget.validate_allocation(280 * MB, "second shot", "crop")
    with pytest.raises(InputError, match=r"third shot needs 0\.4 GB, and cpu has 0\.3 GB free"):
        budget.validate_allocation(400 * MB, "third shot", "crop")


@linux_only
@pytest.mark.parametrize(("limit", "usage"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_clip_exceeding_memory_rlimit_is_rejected(tmp_path, limit, usage):
    clip_path = write_clip(
        tmp_path / "4k.mp4", [cv2.resize(load_photo_crop(left=left), (3840, 2160)) for left in range(6)], "mpeg4"
    )
    program = f"""
import psutil, resource, realatm.cli.restoration
resource.setrlimit(resource.{limit}, (psutil.Process().memory_info().{usage} + 2 * 10**9, resource.RLIM_INFINITY))
realatm.cli.main()
"""
    command = [sys.executable, "-c", program, "restore", clip_path, "--scale", "1", "--device", "cpu"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("realatm: fusing 3840x2160 frames at scale 1.0 needs")


def raise_error(error):
    raise error


@pytest.mark.parametrize(
    ("allocate", "expected"),
    [
        (lambda: np.empty(2**60, "u1"), "out of memory"),
        (lambda: torch.empty(2**60, dtype=torch.uint8), "out of memory"),
        (lambda: cv2.resize(np.zeros((2, 2), "f8"), (2**28, 2**28)), "out of memory"),
        (lambda: raise_error(RuntimeError("can't start new thread")), "out of memory"),
        (lambda: raise_error(torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate")), "out of GPU memory"),
    ],
    ids=["numpy", "torch", "opencv", "thread", "gpu"],
)
def test_allocation_failure_is_reported_as_one_line_error(allocate, expected, model, tmp_path, monkeypatch):
    image_path = write_frames(tmp_path / "images", [load_photo_crop()]) / "frame0.png"
    monkeypatch.setattr(inference, "run_tiled", lambda *_: allocate())
    assert get_cli_error("restore", image_path, "--model", model).startswith(f"realatm: {expected};")


@pytest.mark.parametrize(("available_bytes", "expected"), [(2 * MB, "out of memory"), (500 * MB, "is corrupt")])
def test_decoder_error_is_attributed_to_exhausted_memory(
    cgroup_limit_setter, available_bytes, expected, tmp_path, monkeypatch
):
    def fail_decoding(*_):
        raise av.InvalidDataError(1094995529, "Invalid data found when processing input")

    clip_path = write_clip(tmp_path / "clip.mp4")
    cgroup_limit_setter(900 * MB, 900 * MB - available_bytes)
    monkeypatch.setattr("realatm.media.video.decoding.Decoder._decode_packets", fail_decoding)
    assert expected in get_cli_error("restore", clip_path)


def test_file_name_is_not_mistaken_for_allocation_failure(tmp_path):
    assert "does not exist" in get_cli_error("restore", tmp_path / "out of memory.png")
