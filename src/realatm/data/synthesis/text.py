"""Synthetic text and hard-edged shapes, which are common in long-range imagery but rare in photograph datasets."""

import string
from pathlib import Path

import cv2
import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from realatm.imaging.arrays import resize_array, warp_array_affine
from realatm.media.frame import to_float

FONT_DIRECTORY = Path(matplotlib.get_data_path(), "fonts", "ttf")
FONT_NAMES = ("DejaVuSans", "DejaVuSans-Bold", "DejaVuSansMono", "DejaVuSerif", "STIXGeneralBol", "cmss10", None, None)
"""Matplotlib's bundled fonts, from which one is sampled uniformly per text element. None is Pillow's default font."""
TEXT_CHARACTERS = list(string.ascii_lowercase * 5 + string.ascii_uppercase + string.digits * 2)
"""The alphabet of synthetic text. Characters are sampled independently, so that the model learns no language prior."""
SPARSE_IMAGE_PROBABILITY = 0.2
"""The probability of a mostly empty image, such as a mast against the sky."""
SPARSE_DENSITY_RANGE = (0.05, 0.3)
"""The number of text, bar and shape elements in a mostly empty image, as a fraction of that in other images."""
DENSE_BAR_WIDTH_RANGE = (4.0, 11.0)
"""The width of a bar in a dense bar pattern, in pixels of the canvas, which is supersampled by 2."""
Color = tuple[int, ...]


def _sample_foreground_color(background: np.ndarray, rng: np.random.Generator) -> Color:
    """Return an 8-bit RGB color that contrasts with ``background``, an RGB color ``(3,)`` in [0, 1]."""
    color = background - np.sign(background.mean() - 0.4) * rng.uniform(0.3, 0.9) + rng.uniform(-0.05, 0.05, 3)
    return tuple(int(value) for value in color.clip(0, 1) * 255)


def _draw_text(
    canvas: ImageDraw.ImageDraw, position: np.ndarray, size: float, color: Color, rng: np.random.Generator
) -> None:
    """Draw one to four lines of random characters, centered at ``position`` ``(x, y)``, at font ``size`` in pixels."""
    font_name = FONT_NAMES[rng.integers(len(FONT_NAMES))]
    font = ImageFont.truetype(FONT_DIRECTORY / f"{font_name}.ttf", size) if font_name else ImageFont.load_default(size)
    text = "\n".join("".join(rng.choice(TEXT_CHARACTERS, rng.integers(3, 10))) for _ in range(rng.integers(1, 5)))
    stroke_width = int(rng.integers(int(size / 30) + 1))
    line_spacing = size * rng.uniform(0.2, 1)
    canvas.multiline_text(tuple(position), text, color, font, "mm", line_spacing, stroke_width=stroke_width)


def _draw_bars(
    canvas: ImageDraw.ImageDraw,
    position: np.ndarray,
    edges: np.ndarray,
    length: float,
    color: Color,
    rng: np.random.Generator,
) -> None:
    """Draw a row of bars of ``length`` pixels at a random angle, either parallel or converging as in perspective.

    ``edges`` is ``(bar_count, 2)``: the offsets of each bar's two edges from ``position`` ``(x, y)``, in pixels.
    """
    angle = rng.choice([0, np.pi / 2, rng.uniform(0, np.pi)])
    tangent, normal = np.array([np.cos(angle), np.sin(angle)]), np.array([-np.sin(angle), np.cos(angle)])
    taper = rng.choice([1, rng.uniform(0.1, 1)])
    for left, right in edges:
        corners = ((left, 0), (right, 0), (right * taper, length), (left * taper, length))
        canvas.polygon([tuple(position + u * normal + v * tangent) for u, v in corners], color)


def _compute_bar_edges(bar_count: int, width: float, pitch: float) -> np.ndarray:
    """Return the left and right edges ``(bar_count, 2)``, in pixels from the center of a row of bars.

    Each bar is ``width`` pixels wide, and the bars repeat every ``pitch * width`` pixels.
    """
    left_edges = (np.arange(bar_count) - bar_count / 2) * pitch * width
    return np.stack([left_edges, left_edges + width], 1)


def _draw_sparse_bars(
    canvas: ImageDraw.ImageDraw, position: np.ndarray, size: float, color: Color, rng: np.random.Generator
) -> None:
    """Draw 1 to 14 bars at ``position`` ``(x, y)``, whose width and length scale with ``size``, all in pixels."""
    bar_count, width = int(rng.choice([1, 2, 3, 5, 9, 14])), size * rng.uniform(0.07, 0.35) + 1
    edges = _compute_bar_edges(bar_count, width, rng.uniform(1.6, 3))
    _draw_bars(canvas, position, edges, size * rng.uniform(0.7, 3.5), color, rng)


def _draw_dense_bars(
    canvas: ImageDraw.ImageDraw, position: np.ndarray, size: float, color: Color, rng: np.random.Generator
) -> None:
    """Draw 8 to 23 narrow bars at ``position`` ``(x, y)``, whose length scales with ``size``, all in pixels.

    Blur reduces the bars to a low-contrast periodic pattern, which the model must not remove as a codec artifact.
    """
    bar_count, width = int(rng.integers(8, 24)), rng.uniform(*DENSE_BAR_WIDTH_RANGE)
    edges = _compute_bar_edges(bar_count, width, rng.uniform(1.7, 2.4))
    _draw_bars(canvas, position, edges, size * rng.uniform(1.5, 3.5), color, rng)


def _draw_shape(
    canvas: ImageDraw.ImageDraw, position: np.ndarray, size: float, color: Color, rng: np.random.Generator
) -> None:
    """Draw a filled or outlined ellipse or rectangle, extending up to ``size`` pixels from ``position`` ``(x, y)``."""
    half_extent = size * rng.uniform(0.1, 1, 2)
    draw_primitive = canvas.ellipse if rng.random() < 0.5 else canvas.rectangle
    fill = color if rng.random() < 0.5 else None
    line_width = int(size * rng.uniform(0.03, 0.2)) + 1
    draw_primitive([*(position - half_extent), *(position + half_extent)], fill, color, line_width)


def render_text_board(size: int, rng: np.random.Generator, zoom: float = 1.0) -> np.ndarray:
    """Return a float ``(size, size, 3)`` image of random text, bars and shapes, slightly rotated and unevenly lit.

    Values are in [0, 1]. ``zoom`` multiplies the minimum element size.
    """
    canvas_size = 2 * size
    background = rng.uniform(0.1, 0.9) + rng.uniform(-0.1, 0.1, 3)
    image = Image.new("RGB", (canvas_size, canvas_size), tuple(int(value) for value in background * 255))
    canvas = ImageDraw.Draw(image)
    element_size = 20 * zoom * (4.5 / zoom) ** rng.random()  # log-uniform from 20 * zoom to 90 canvas pixels
    element_probabilities = rng.dirichlet([1.2, 0.7, 0.3, 0.35])
    shared_color = _sample_foreground_color(background, rng) if rng.random() < 0.6 else None
    density = rng.uniform(*SPARSE_DENSITY_RANGE) if rng.random() < SPARSE_IMAGE_PROBABILITY else 1
    draw_functions = _draw_text, _draw_sparse_bars, _draw_shape, _draw_dense_bars
    for _ in range(int(density * canvas_size**2 / element_size**2 / rng.uniform(7, 14)) + 3):
        draw_element = draw_functions[rng.choice(len(draw_functions), p=element_probabilities)]
        position, jittered_size = rng.uniform(0, canvas_size, 2), element_size * rng.uniform(0.7, 1.3)
        draw_element(canvas, position, jittered_size, shared_color or _sample_foreground_color(background, rng), rng)
    rotation = cv2.getRotationMatrix2D((size, size), rng.normal(0, 6), 1)
    rotated_image = warp_array_affine(np.asarray(image), rotation, (canvas_size, canvas_size))
    illumination = resize_array(1 - rng.uniform(0, 0.2) * rng.random((4, 4), np.float32), (size, size), "cubic")
    return (to_float(resize_array(rotated_image, (size, size), "area")) * illumination[..., None]).clip(0, 1)
