"""A toy task for vision models: name the color of a shape, which only the picture shows."""

import random

from PIL import Image, ImageDraw

from fleet.recipes.data.images import RowImage, inspect
from fleet.recipes.data.problems import Problem

QUESTION = "What color is the shape? Answer in one word."
COLORS = ("red", "green", "blue", "yellow")
PIXELS = 256


def shapes(rng: random.Random, count: int) -> list[Problem]:
    colors = rng.choices(COLORS, k=count)
    pictures = (inspect(RowImage(_drawn(rng, color))) for color in colors)
    return [
        Problem(QUESTION, color, {}, f"a {color} shape", color, (picture,))
        for color, picture in zip(colors, pictures, strict=True)
    ]


def _drawn(rng: random.Random, color: str) -> Image.Image:
    radius = rng.randrange(PIXELS // 5, PIXELS // 3)
    x, y = (rng.randrange(radius, PIXELS - radius) for _ in "xy")
    picture, sides = Image.new("RGB", (PIXELS, PIXELS), "white"), rng.randrange(3, 7)
    ImageDraw.Draw(picture).regular_polygon((x, y, radius), sides, rng.randrange(360), fill=color)
    return picture
