"""Writes synthetic data that is sampled on a grid: pictures, and a flow field.

Usage, in the folder where the program runs: grids.py NAME
"""

import json
import sys
from pathlib import Path

import numpy as np
from data import RANDOM, mnist, place


def facades() -> None:
    from PIL import Image

    for split, count in [("train", 10), ("test", 3)]:
        for number in range(count):
            for side in "ab":
                pixels = RANDOM.integers(256, size=(12, 12, 3), dtype=np.uint8)
                path = place(f"dataset/facades/{split}/{side}/{number}.jpg")
                Image.fromarray(pixels).resize((1024, 1024)).save(path)


def digits_to_attack() -> None:
    mnist(train=640, test=64)
    # The script imports its modules as if it were beside them.
    Path("main.py").rename("src/main.py")


def digits_to_colour() -> None:
    import torch

    # Both splits are pooled, and dealt out to three domains.
    mnist(train=100, test=20)
    torch.manual_seed(0)
    widths = {"conv1": 2, "conv2": 64, "conv3": 128, "conv4": 128}
    weights = {
        f"{name}.weight": torch.randn(64 if width == 2 else 128, width, 3, 3) / (3 * width**0.5)
        for name, width in widths.items()
    }
    torch.save({"encoder": weights, "queue": torch.full((128, 196_608), 0.01)}, "contrastive.pt")


def digits_to_embed() -> None:
    mnist(train=1700, test=500)


def vortices() -> None:
    # A Taylor-Green vortex. After a header, each line is t, x, y, pressure and the two velocities.
    t, x, y = (axis.ravel() for axis in np.meshgrid(*[np.linspace(0, 3, 16)] * 3))
    decay = np.exp(-t / 50)
    pressure = -(np.cos(2 * x) + np.cos(2 * y)) * decay**2 / 4
    rows = np.column_stack([t, x, y, pressure, np.cos(x) * np.sin(y) * decay, -np.sin(x) * np.cos(y) * decay])
    Path("flow.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in [list("txypuv"), *rows.tolist()]))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
