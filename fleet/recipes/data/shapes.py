"""A toy task for vision models: name a shape, which only the picture shows."""

import random

from PIL import Image, ImageDraw

from fleet.recipes.data.images import RowImage, inspect
from fleet.recipes.data.problems import Problem

QUESTION = "Describe the shape in one word."
SIDES = {"triangle": 3, "square": 4, "circle": 90}
COLORS = ("red", "green", "blue", "orange")
PIXELS = 256


def shapes(rng: random.Random, count: int) -> list[Problem]:
    names = rng.choices([*SIDES], k=count)
    return [
        Problem(QUESTION, name, {}, f"a {name}", name, (inspect(RowImage(_drawn(rng, name))),))
        for name in names
    ]


def _drawn(rng: random.Random, name: str) -> Image.Image:
    radius = rng.randrange(PIXELS // 6, PIXELS // 3)
    x, y = (rng.randrange(radius, PIXELS - radius) for _ in "xy")
    picture = Image.new("RGB", (PIXELS, PIXELS), "white")
    turn, color = rng.randrange(360), rng.choice(COLORS)
    ImageDraw.Draw(picture).regular_polygon((x, y, radius), SIDES[name], turn, fill=color)
    return picture
