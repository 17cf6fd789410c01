"""Writes synthetic archives: of movements, answers, meter readings, digits, dynamics and captions.

Usage, in the folder where the program runs: archives.py NAME
"""

import json
import sys
from pathlib import Path

import numpy as np
from data import RANDOM, mnist, place, words
from samples import picture


def movements() -> None:
    import torch

    for split, count in [("train", 448), ("val", 64), ("test", 64)]:
        samples = torch.from_numpy(RANDOM.standard_normal((count, 9, 128), dtype=np.float32))
        labels = torch.from_numpy(RANDOM.integers(6, size=count))
        torch.save({"samples": samples, "labels": labels}, place(f"data/HAR/{split}.pt"))


def answers() -> None:
    import torch

    for split, count in [("train", 320), ("test", 64)]:
        texts = [
            " . ".join(words(length, 200) for length in RANDOM.integers(10, 18, 5)) for _ in range(count)
        ]
        rows = [f"{number % 4 + 1},{text}\n" for number, text in enumerate(texts)]
        place(f"data/{split}.csv").write_text("".join(rows))
    vectors = RANDOM.normal(size=(5000, 50)).round(3)
    rows = [f"w{number} {' '.join(map(str, vector))}\n" for number, vector in enumerate(vectors)]
    Path("data/glove.6B.50d.txt").write_text("".join(rows))
    torch.save(torch.from_numpy(RANDOM.standard_normal((400_000, 50), dtype=np.float32)), "data/wiki.pt")
    Path("trained_models").mkdir(exist_ok=True)


def meter_readings() -> None:
    np.savetxt(place("data/electricity.txt"), RANDOM.uniform(1, 100, size=(510, 321)), "%.2f", ",")
    Path("model").mkdir(exist_ok=True)


def coloured_digits() -> None:
    import torch

    mnist(train=160, test=32, folder="dataset")
    for split, count in [("train", 160), ("test", 32)]:
        for number in range(count):
            picture(f"dataset/mnist_m/mnist_m_{split}/{number}.png", (32, 32))
        rows = [f"{number}.png {number % 10}\n" for number in range(count)]
        Path(f"dataset/mnist_m/mnist_m_{split}_labels.txt").write_text("".join(rows))
    torch.manual_seed(0)
    weights = {"conv1": torch.randn(64, 3, 5, 5) / 10, "fc1": torch.randn(3072, 6272) / 80}
    torch.save(weights, place("models/svhn.pth"))


def dynamics() -> None:
    np.save("controls.npy", RANDOM.normal(scale=0.1, size=(376, 17)))


def captions() -> None:
    marks = {"<pad>": 0, "<start>": 998, "<end>": 999}
    place("data/WORDMAP_coco.json").write_text(json.dumps({f"w{n}": n for n in range(1, 998)} | marks))
    for split, count in [("TRAIN", 10), ("VAL", 2)]:
        np.save(
            f"data/{split}_IMAGES_coco.npy", RANDOM.integers(256, size=(count, 3, 64, 64), dtype=np.uint8)
        )
        lengths = RANDOM.integers(2, 5, size=2 * count).tolist()
        rows = [[998, *RANDOM.integers(1, 998, size=n).tolist(), 999, *[0] * (4 - n)] for n in lengths]
        Path(f"data/{split}_CAPTIONS_coco.json").write_text(json.dumps(rows))
        Path(f"data/{split}_CAPLENS_coco.json").write_text(json.dumps([n + 2 for n in lengths]))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
