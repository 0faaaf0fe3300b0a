"""Tabulates the results of ``make reproduce`` next to Tables 1 to 3 of the paper."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from realatm.errors import InputError
from realatm.evaluation.tables import Table
from realatm.metrics.noise_control import NOISE_CONTROL, RAW_INPUT
from realatm.run_format import read_run_record

log = logging.getLogger(__name__)
# The values in the paper's Tables 1, 2 and 3, which were measured on REDS and BRIAR.
PUBLISHED_PSNR_AND_SSIM = {RAW_INPUT: (24.19, 0.7263), "synatm": (30.61, 0.8168)}
PUBLISHED_BRISQUE_AND_PIQE = {
    RAW_INPUT: (47.67, 63.39),
    NOISE_CONTROL: ("", ""),
    "synatm": (46.99, 68.89),
    "realatm": (44.90, 49.95),
}
PUBLISHED_TOP_20_AND_15 = {RAW_INPUT: ("18.5%", "14.8%"), "synatm": ("14.8%", "7.4%"), "realatm": ("25.9%", "16.7%")}


def _read_json(path: Path) -> Any:
    if not path.exists():
        raise InputError(f"{path} does not exist; pass the output directory of `make reproduce`")
    return json.loads(path.read_text())


def _build_full_reference_table(scores: dict[str, float]) -> Table:
    """Return Table 1 from the ``scores.json`` of the Syn-ATM run."""
    rows = []
    for (label, published), prefix in zip(PUBLISHED_PSNR_AND_SSIM.items(), ("test/input_", "test/"), strict=True):
        rows.append([label, f"{scores[prefix + 'psnr']:.2f}", f"{scores[prefix + 'ssim']:.4f}", *published])
    return Table("Table 1: simulated test pairs", ["", "PSNR", "SSIM", "Paper's PSNR", "Paper's SSIM"], rows)


def _build_no_reference_table(summary: dict[str, Any]) -> Table:
    """Return Table 2 from the ``summary`` in an evaluation report's ``scores.json``."""
    metric_names = ("brisque", "piqe", "added_noise")
    rows = [
        [
            label,
            *(f"{summary[label][name]['mean']:.2f}" if name in summary[label] else "none" for name in metric_names),
            *published,
        ]
        for label, published in PUBLISHED_BRISQUE_AND_PIQE.items()
    ]
    header = ["", "BRISQUE", "PIQE", "Added noise", "Paper's BRISQUE", "Paper's PIQE"]
    return Table("Table 2: real footage", header, rows)


def _build_identification_table(curves: dict[str, list[float]]) -> Table:
    """Return Table 3 from the CMC ``curves`` by label. With fewer than M identities, top-M is a curve's last value."""
    rows = [
        [label, *(f"{curves[label][:m][-1]:.1%}" for m in (20, 15)), *published]
        for label, published in PUBLISHED_TOP_20_AND_15.items()
    ]
    return Table("Table 3: identification", ["", "Top-20", "Top-15", "Paper's top-20", "Paper's top-15"], rows)


def build_paper_tables(directory: Path) -> Iterator[Table]:
    """Yield Tables 1 and 2 for the reproduction in ``directory``, and Table 3 if it had a gallery and probes."""
    read_run_record(directory / "synatm")  # rejects a newer run format
    yield _build_full_reference_table(_read_json(directory / "synatm" / "scores.json"))
    yield _build_no_reference_table(_read_json(directory / "report" / "scores.json")["summary"])
    if (cmc_path := directory / "identification" / "cmc.json").exists():
        yield _build_identification_table(_read_json(cmc_path))
    else:
        log.warning("Table 3 needs GALLERY= and PROBES=.")
