"""Writes synthetic labelled samples: scenes, words, headlines, photographs and tunes.

Usage, in the folder where the program runs: samples.py NAME
"""

import json
import pickle
import string
import sys
from pathlib import Path

import numpy as np
from data import RANDOM, mnist, place


def picture(name: str, size: tuple[int, int]) -> None:
    from PIL import Image

    pixels = RANDOM.integers(256, size=(12, 12, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize(size).save(place(name))


def digits_to_label() -> None:
    mnist(train=640, test=256, folder="data/MNIST")


def scenes_with_questions() -> None:
    def scene() -> tuple:
        # Four questions and their answers, of each of three kinds.
        kinds = [(RANDOM.integers(2, size=(4, 18)), RANDOM.integers(10, size=4)) for _ in range(3)]
        return RANDOM.random((75, 75, 3)), *kinds

    splits = [[scene() for _ in range(count)] for count in (8, 2)]
    place("data/sort-of-clevr.pickle").write_bytes(pickle.dumps(splits))


def piano_rolls() -> None:
    from scipy.io import savemat

    splits = {}
    for split, count in [("traindata", 24), ("validdata", 4), ("testdata", 4)]:
        splits[split] = np.empty((1, count), dtype=object)
        for number in range(count):
            splits[split][0, number] = (RANDOM.random((241 + number % 3 * 16, 88)) < 0.05).astype(np.uint8)
    savemat(place("mdata/Nottingham.mat"), splits)


def photographs() -> None:
    names = [f"photographs/{number}.jpg" for number in range(112)]
    for name in names:
        picture(name, (800, 600))
    Path("train_images.json").write_text(json.dumps(names))


def printed_words() -> None:
    import torch

    sys.path.insert(0, ".")
    from model import CRNN

    lexicon = ["".join(RANDOM.choice(list(string.ascii_lowercase), 5)) for _ in range(20)]
    place("words/lexicon.txt").write_text("\n".join(lexicon))
    for split, count in [("train", 20), ("val", 8)]:
        for number in range(count):
            picture(f"words/{split}/{number}.jpg", (120, 31))
        lines = [f"{split}/{number}.jpg {number}" for number in range(count)]
        Path(f"words/annotation_{split}.txt").write_text("\n".join(lines))
    torch.manual_seed(0)
    weights = CRNN(1, 32, 48, 37).state_dict()
    squares = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    torch.save({"model": weights, "optimizer": squares}, place("checkpoints/pretrained.pt"))


def headlines() -> None:
    for split, count in [("train", 1240), ("dev", 80), ("test", 80)]:
        texts = ["".join(map(chr, 0x4E00 + RANDOM.integers(300, size=24))) for _ in range(count)]
        lines = [f"{text}\t{number % 10}\n" for number, text in enumerate(texts)]
        place(f"THUCNews/data/{split}.txt").write_text("".join(lines), encoding="utf-8")
    Path("THUCNews/data/class.txt").write_text("\n".join(f"topic{number}" for number in range(10)))
    Path("THUCNews/saved_dict").mkdir()
    vectors = np.tile(RANDOM.normal(size=(400, 300)).astype(np.float32), (200, 1))
    np.savez_compressed("THUCNews/data/all_vectors.npz", embeddings=vectors.round())


if __name__ == "__main__":
    globals()[sys.argv[1]]()
