"""Measures the range of each channel that enters the image tower's dense layers, on generated images.

`python -m tagloom.encoders.siglip.ranges ENCODER` replaces the stored ranges. That changes the features, so it needs a
new key and build name. The ranges only balance the channels: an image that exceeds them is not clipped.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter
from safetensors.numpy import save

from tagloom.encoders.onnx_builder import OnnxGraphBuilder
from tagloom.encoders.registry import ENCODERS
from tagloom.encoders.runtime import open_session
from tagloom.encoders.siglip.graphs import add_image_tower
from tagloom.encoders.siglip.towers import NATIVE_SIDE, WEIGHTS_FILE, WIDTH, SiglipImageTower
from tagloom.encoders.siglip.transformer import TransformerBuilder
from tagloom.progress import ignore_progress

_IMAGE_COUNT = 48


def draw_dead_leaves(seed: int) -> Image.Image:
    """Return overlapping shapes whose sizes follow a power law: the dead leaves model of natural images."""
    random = np.random.default_rng(seed)
    image = Image.new("RGB", (NATIVE_SIDE, NATIVE_SIDE))
    draw, tint, min_radius = ImageDraw.Draw(image), random.uniform(40, 200, 3), random.choice([1, 2, 5, 12, 30])
    contrast, saturation = random.uniform(20, 90), random.uniform(0, 50)
    for radius in min_radius / np.sqrt(random.uniform(0.002, 1, 3000 // min_radius)):
        x, y = random.uniform(0, NATIVE_SIDE, 2)
        color = (tint + random.normal(0, contrast) + random.normal(0, saturation, 3)).clip(0, 255)
        draw_shape = draw.ellipse if random.random() < 0.6 else draw.rectangle
        draw_shape([x - radius, y - radius * random.random(), x + radius, y + radius], fill=tuple(map(int, color)))
    return image.filter(ImageFilter.GaussianBlur(random.random()))


def write_ranges(tower: SiglipImageTower) -> None:
    with tempfile.TemporaryDirectory() as directory:
        graph = OnnxGraphBuilder(path := Path(directory, "ranges.onnx"))
        builder = TransformerBuilder(graph, tower.checkpoint.fetch_file(WEIGHTS_FILE, ignore_progress), "vision_model")
        add_image_tower(builder, tower, ignore_progress)
        graph.save(*builder.unbalanced_outputs.values())
        session = open_session(path, 1)
        runs = [session(tower.extract_patches(draw_dead_leaves(seed))) for seed in range(_IMAGE_COUNT)]
    ranges = {}
    for name, outputs in zip(builder.unbalanced_outputs, zip(*runs, strict=True), strict=True):
        values = np.concatenate([output.reshape(-1, WIDTH) for output in outputs])
        ranges[name] = np.stack([values.min(axis=0), values.max(axis=0)]).astype(np.float16)
    tower.ranges_path.write_bytes(save(ranges))


if __name__ == "__main__":
    image_tower = ENCODERS[sys.argv[1]].image
    assert isinstance(image_tower, SiglipImageTower)
    write_ranges(image_tower)
