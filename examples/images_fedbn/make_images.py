"""Writes the made-up photographs of three cameras, as CAMERA/SHAPE/image, and some new ones from one of them."""

from pathlib import Path

import numpy as np
from PIL import Image

rng = np.random.default_rng(0)
#: Each camera's colour for the background, and for the shape.
CAMERAS = {
    "bright": ((200, 200, 190), (255, 255, 240)),
    "dim": ((10, 10, 30), (60, 60, 90)),
    "sharp": ((20, 60, 20), (220, 250, 200)),
}


def shapes() -> dict[str, np.ndarray]:
    """Which pixels each covers, at a random place and size."""
    y, x = np.abs(np.mgrid[:16, :16] - rng.uniform(6, 10, (2, 1, 1)))
    distance = np.hypot(x, y) / rng.uniform(4, 6)
    disc = distance < 1
    return {"disc": disc, "ring": disc & (distance > 0.65), "cross": disc & (np.minimum(x, y) < 1)}


def photograph(folder: Path, camera: str, count: int) -> None:
    background, colour = CAMERAS[camera]
    for number in range(count):
        for shape, covered in shapes().items():
            pixels = rng.normal(np.where(covered[..., None], colour, background), 8).clip(0, 255)
            (folder / shape).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / shape / f"{number}.png")


for name in CAMERAS:
    photograph(Path("cameras", name), name, 40)
photograph(Path("new-dim"), "dim", 20)
