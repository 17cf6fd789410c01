"""Writes synthetic collections: alphabets, shopping visits, sensor readings, digits and paintings.

Usage, in the folder where the program runs: corpora.py NAME
"""

import pickle
import sys
from datetime import UTC, datetime, timedelta

import numpy as np
from data import RANDOM, mnist, place
from samples import picture


def alphabets() -> None:
    from PIL import Image

    # Each character is a class in each of four rotations.
    for split, count in [("train", 20), ("val", 5), ("test", 5)]:
        characters = [f"{split}/character{number:02}" for number in range(count)]
        classes = [f"{name}/rot{angle:03}\n" for name in characters for angle in (0, 90, 180, 270)]
        place(f"../dataset/splits/vinyals/{split}.txt").write_text("".join(classes))
        for name in characters:
            strokes = RANDOM.random((15, 15)) < 0.8
            for drawing in range(6):
                image = Image.fromarray(strokes ^ (RANDOM.random(strokes.shape) < 0.1))
                image.resize((105, 105)).save(place(f"../dataset/data/{name}/{drawing}.png"))


def shopping_visits() -> None:
    import torch

    items = 43_098
    for split, count in [("train", 700), ("test", 300)]:
        clicks = [RANDOM.integers(1, items, size=size).tolist() for size in RANDOM.integers(2, 12, count)]
        pairs = [visit[:-1] for visit in clicks], [visit[-1] for visit in clicks]
        place(f"../datasets/diginetica/{split}.txt").write_bytes(pickle.dumps(pairs))
    torch.manual_seed(0)
    torch.save(torch.randn(items, 512), "../datasets/diginetica/titles.pt")


def hourly_readings() -> None:
    # 399 hours are split 279, 41 and 79, which makes 160, 18 and 56 windows.
    start = datetime(2020, 1, 1, tzinfo=UTC)
    phases = RANDOM.uniform(0, 6, 7)
    lines = ["date,a,b,c,d,e,f,OT\n"]
    for hour in range(399):
        values = np.sin(hour * np.pi / 12 + phases) + RANDOM.normal(scale=0.1, size=7)
        row = ",".join(f"{value:.3f}" for value in values)
        lines.append(f"{start + timedelta(hours=hour):%Y-%m-%d %H:%M:%S},{row}\n")
    place("dataset/readings.csv").write_text("".join(lines))


def digits_to_glimpse() -> None:
    mnist(train=2560, test=16)


def paintings() -> None:
    import net
    import torch

    for folder in ("content", "style"):
        for number in range(12):
            picture(f"pictures/{folder}/{number}.jpg", (256, 256))
    torch.manual_seed(0)
    for layer in [*net.vgg, *net.decoder]:
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
            torch.nn.init.zeros_(layer.bias)
    torch.save(net.vgg.state_dict(), place("models/vgg_normalised.pth"))
    moments = [[torch.zeros_like(weight) for weight in net.decoder.parameters()] for _ in range(2)]
    earlier = {
        "encoder": net.vgg[:31].state_dict(),
        "decoder": net.decoder.state_dict(),
        "optimizer": moments,
    }
    torch.save(earlier, "models/earlier.pth")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
