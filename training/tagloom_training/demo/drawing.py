"""Synthetic landscapes, generated from their tags and concepts."""

import csv
import random
from collections.abc import Callable
from pathlib import Path

from PIL import Image, ImageDraw

type Color = tuple[int, int, int]

_WIDTH, _HEIGHT = 256, 192
_SKY_COLORS: dict[str, Color] = {"day": (125, 185, 240), "sunset": (245, 145, 95), "night": (18, 22, 60)}
_GROUND_COLORS: dict[str, Color] = {
    "sea": (20, 105, 160),
    "grass": (105, 180, 70),
    "sand": (225, 200, 135),
    "snow": (240, 244, 250),
}


def _draw_tree(canvas: ImageDraw.ImageDraw, x: int, y: int, size: int) -> None:
    canvas.rectangle((x - size // 8, y - size, x + size // 8, y), fill=(95, 60, 30))
    canvas.polygon([(x - size, y - size // 2), (x + size, y - size // 2), (x, y - 3 * size)], fill=(15, 80, 35))


def _draw_house(canvas: ImageDraw.ImageDraw, x: int, y: int, size: int) -> None:
    canvas.rectangle((x - size, y - size, x + size, y), fill=(200, 35, 40))
    canvas.polygon([(x - size - 5, y - size), (x + size + 5, y - size), (x, y - 2 * size)], fill=(110, 20, 25))
    canvas.rectangle((x - size // 4, y - size // 2, x + size // 4, y), fill=(60, 30, 20))


def _draw_balloon(canvas: ImageDraw.ImageDraw, x: int, y: int, size: int) -> None:
    top = y // 8
    canvas.line((x, top + size, x, top + 3 * size), fill=(50, 50, 50), width=2)
    canvas.ellipse((x - size, top, x + size, top + 2 * size), fill=(215, 70, 220))


_OBJECTS: dict[str, Callable[[ImageDraw.ImageDraw, int, int, int], None]] = {
    "tree": _draw_tree,
    "house": _draw_house,
    "balloon": _draw_balloon,
}


def draw_picture(seed: int) -> tuple[Image.Image, list[str], list[str]]:
    """Return the image for `seed`, its tags (the ground and the objects) and its one concept (the time of day)."""
    generator = random.Random(seed)
    sky, ground = generator.choice(list(_SKY_COLORS)), generator.choice(list(_GROUND_COLORS))

    def jitter_color(color: Color) -> tuple[int, ...]:
        return tuple(min(255, max(0, channel + generator.randint(-14, 14))) for channel in color)

    picture = Image.new("RGB", (_WIDTH, _HEIGHT), jitter_color(_SKY_COLORS[sky]))
    canvas = ImageDraw.Draw(picture)
    left, right = generator.randint(80, 125), generator.randint(80, 125)
    canvas.polygon(
        [(0, left), (_WIDTH, right), (_WIDTH, _HEIGHT), (0, _HEIGHT)], fill=jitter_color(_GROUND_COLORS[ground])
    )
    objects = [name for name in _OBJECTS if generator.random() < 0.35 and (ground != "sea" or name == "balloon")]
    for name, x in zip(objects, generator.sample([45, 128, 211], len(objects)), strict=True):
        _OBJECTS[name](canvas, x + generator.randint(-12, 12), generator.randint(140, 180), generator.randint(22, 34))
    return picture, [ground, *objects], [sky]


def draw_collection(output_directory: Path, count: int, seed: int = 0) -> Path:
    """Draw `count` pictures into `output_directory`, and return the table that lists them with their labels."""
    (output_directory / "images").mkdir(parents=True, exist_ok=True)
    table = output_directory / "labels.tsv"
    with table.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t")
        writer.writerow(["path", "tags", "concepts"])
        for index in range(count):
            picture, tags, concepts = draw_picture(seed * 1_000_000 + index)
            path = f"images/{index:04}.jpg"
            picture.save(output_directory / path, quality=90)
            writer.writerow([path, ",".join(tags), ",".join(concepts)])
    return table
