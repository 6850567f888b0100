"""Drawings of coloured shapes, which are the data of the tiny image and video presets."""

from itertools import product

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

Pixels = NDArray[np.uint8]  # height, width and RGB. A video has the frames first

COLOURS = {
    "red": (210, 40, 40),
    "green": (40, 180, 40),
    "blue": (40, 60, 210),
    "yellow": (220, 210, 40),
}
SHAPES = ("circle", "square", "triangle")
KINDS = list(product(COLOURS, SHAPES))
BACKGROUND = (150, 150, 150)  # pipelines clamp their pixels, so they learn badly near white
CANVAS = 256  # shapes are drawn at this size and then scaled down, which smooths their edges
SIDE, FRAMES = 16, 5  # of what the stand-in pipelines generate
IMAGE_LATENTS, VIDEO_LATENTS = (1, 4, 8, 8), (1, 4, 3, 8, 8)


def drawing(colour: str, shape: str, side: int = SIDE, centre: float = 0.5) -> Pixels:
    """`centre` is the shape's distance from the left edge, as a share of the width."""
    image = Image.new("RGB", (CANVAS, CANVAS), BACKGROUND)
    pen, x, y, radius = ImageDraw.Draw(image), centre * CANVAS, CANVAS / 2, 0.35 * CANVAS
    if shape == "circle":
        pen.circle((x, y), radius, COLOURS[colour])
    else:
        pen.regular_polygon((x, y, radius), 3 if shape == "triangle" else 4, fill=COLOURS[colour])
    return np.array(image.resize((side, side), Image.Resampling.BOX))


def images() -> dict[str, Pixels]:
    """The drawings by their captions."""
    return {f"a {colour} {shape}": drawing(colour, shape) for colour, shape in KINDS}


def videos() -> dict[str, Pixels]:
    """Shapes that cross the picture, by their captions."""
    made = {}
    for index, (colour, shape) in enumerate(KINDS):
        frames = [drawing(colour, shape, centre=x) for x in np.linspace(0.35, 0.65, FRAMES)]
        way, step = ("left", -1) if index % 2 else ("right", 1)
        made[f"a {colour} {shape} moves {way}"] = np.stack(frames[::step])
    return made


def latents(shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Fixed noise. RandomState gives the same numbers in every release of NumPy."""
    return np.random.RandomState(0).standard_normal(shape).astype(np.float32)
