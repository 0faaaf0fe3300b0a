"""Groups the pages of a TIFF file into frames, by the axes that tifffile reads from ImageJ, OME and other metadata."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tifffile import TIFF, TiffFile, TiffPage, TiffPageSeries

from realatm.errors import InputError
from realatm.media.image.axes import Axis, AxisType, PlaneAxis, resolve_axes

_CHANNEL_AXIS_CODES = "CSEH"  # channel, sample, wavelength, lifetime
_UNLABELED_AXIS_CODES = "IQ"  # sequence, other
_UNSTRUCTURED_SERIES_KINDS = ("generic", "uniform")
"""The values of ``TiffPageSeries.kind`` for pages that tifffile groups without any axis metadata."""


@dataclass(frozen=True)
class TiffLayout:
    """The assignment of a TIFF file's pages to frames.

    Args:
        frames: One tuple per frame, which contains either a single page or the red, green and blue pages.
        notes: Messages for the user on how the axes were interpreted.
        dropped_metadata: Descriptions of the pages that belong to no frame.
    """

    frames: list[tuple[TiffPage, ...]]
    notes: tuple[str, ...] = ()
    dropped_metadata: tuple[str, ...] = ()


def _find_full_size_pages(tiff: TiffFile) -> tuple[list[TiffPage], bool]:
    """Return the pages of ``tiff`` that have the shape of its largest page, and whether any page has another shape.

    Thumbnails and masks are ignored for both results, unless the file has no other pages.
    """
    pages = [page.aspage() for page in tiff.pages]
    pages += [child.aspage() for page in pages if page.is_reduced for child in page.pages or ()]
    pages = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages
    largest_page = max(pages, key=lambda page: page.imagewidth * page.imagelength)
    full_size_pages = [page for page in pages if page.shape == largest_page.shape]
    return full_size_pages, len(full_size_pages) < len(pages)


def _group_pages(grid: np.ndarray, axis_codes: str, plane_axis: PlaneAxis | None, path: Path) -> TiffLayout:
    """Return the layout that groups the pages in ``grid`` into frames.

    Args:
        grid: An object array of pages, with one dimension per axis code. Pages that are not in the file are None.
        axis_codes: tifffile's letter for each dimension of ``grid``, such as ``"TC"``.
        plane_axis: Overrides ``axis_codes`` on whether the planes are frames or RGB channels.
        path: The file, for error messages.
    """
    is_present = np.not_equal(grid, np.array(None))
    grid = grid[np.ix_(*map(np.unique, np.nonzero(is_present)))]  # a data set may span several files
    is_gray = next(page for page in grid.flat if page is not None).samplesperpixel == 1
    axes: list[Axis] = []
    for code, size in zip(axis_codes, grid.shape, strict=True):
        # RGB pages already contain their channels, and "C" is only tifffile's default label for a stack of them.
        axis_type = AxisType.CHANNEL if code in _CHANNEL_AXIS_CODES and is_gray else AxisType.TIME
        if code in _UNLABELED_AXIS_CODES and any(axis.size > 1 for axis in axes):
            axis_type = AxisType.UNLABELED
        axes.append(Axis(TIFF.AXES_NAMES.get(code, code), size, axis_type))
    layout = resolve_axes(axes, plane_axis, path, is_gray)
    if layout.color_index is None:
        page_groups = grid.reshape(-1, 1)
    else:
        page_groups = np.moveaxis(grid, layout.color_index, -1).reshape(-1, 3)
    frames = [tuple(group) for group in page_groups if all(page is not None for page in group)]
    notes = layout.notes
    for index, (code, axis) in enumerate(zip(axis_codes, axes, strict=True)):
        if axis.size > 1 and code not in f"T{_UNLABELED_AXIS_CODES}" and not plane_axis:
            notes += (f"its {axis.name} axis was read as {'RGB' if index == layout.color_index else 'time'}",)
    return TiffLayout(frames, notes)


def _create_page_grid(pages: list[TiffPage | None], shape: tuple[int, ...]) -> np.ndarray:
    """Return ``pages`` as an object array of ``shape``, padded with None."""
    grid = np.full(math.prod(shape), None, object)
    for index, page in enumerate(pages):
        grid[index] = page
    return grid.reshape(shape)


def _group_series(series: TiffPageSeries, plane_axis: PlaneAxis | None, path: Path) -> TiffLayout:
    """Return the layout that groups the pages of ``series`` into frames, by the axes in its metadata.

    A series is tifffile's group of pages that form one array. ``plane_axis`` overrides the labels of its axes.
    ``path`` is for error messages.
    """
    if series.is_truncated:  # only the first page of the series has an image file directory (IFD)
        raise InputError(f"{path} is a single-IFD ImageJ stack, which is unsupported; save it as BigTIFF or as frames")
    # The leading axis_count axes index the pages, and the remaining axes index the samples within a page.
    axis_count = next(count for count in range(series.ndim + 1) if math.prod(series.shape[:count]) >= len(series))
    pages = [None if page is None else page.aspage() for page in series]
    grid = _create_page_grid(pages, (1, *series.shape[:axis_count]))
    return _group_pages(grid, f"I{series.axes[:axis_count]}", plane_axis, path)


def read_tiff_layout(tiff: TiffFile, plane_axis: PlaneAxis | None, path: Path) -> TiffLayout:
    """Return the layout that groups the full-size pages of ``tiff`` into frames.

    ``plane_axis`` overrides the axis labels in the file's metadata. ``path`` is for error messages.
    """
    pages, has_other_sizes = _find_full_size_pages(tiff)
    if pages[0].imagedepth > 1:
        raise InputError(
            f"{path} is a volumetric TIFF (ImageDepth={pages[0].imagedepth}), which is unsupported; "
            "save it with one page for each frame"
        )
    dropped_metadata: tuple[str, ...] = ("pages of other sizes",) if has_other_sizes else ()
    offsets = {page.offset for page in pages}
    layouts = [
        _group_series(series, plane_axis, path)
        for series in tiff.series
        if series.kind not in _UNSTRUCTURED_SERIES_KINDS and series.keyframe.offset in offsets
    ]
    page_count = sum(len(frame) for layout in layouts for frame in layout.frames)
    if tiff.is_ome and len(layouts) > 1 and len(layouts[0].frames) > 1:  # such as several stage positions
        layouts, dropped_metadata = layouts[:1], (*dropped_metadata, "further OME images")
    elif len(layouts) == len(pages) or page_count < 2:  # no series in the metadata spans several pages
        layouts = [_group_pages(_create_page_grid([*pages], (len(pages),)), "I", plane_axis, path)]
    elif page_count < len(pages):
        dropped_metadata += ("pages that belong to no complete frame",)
    frames = [frame for layout in layouts for frame in layout.frames]
    return TiffLayout(frames, layouts[0].notes, dropped_metadata)
