"""Writes synthetic scenes of objects and of moving blocks, digits, and pairs of parsed sentences.

Usage, in the folder where the program runs: scenes.py NAME
"""

import pickle
import sys
from pathlib import Path

import numpy as np
from data import RANDOM, mnist, place, words
from samples import picture


def objects() -> None:
    for number in range(16):
        picture(f"scenes/{number}/0.png", (160, 160))


def pictures_and_short_config() -> None:
    import yaml

    for number in range(20):
        picture(f"pictures/unlabelled/{number}.png", (96, 96))
    path = Path("config/config.yaml")
    config = yaml.safe_load(path.read_text())
    config["network"]["fine_tune_from"] = None
    config["data_transforms"]["input_shape"] = "(32,32,3)"
    config["trainer"] |= {"batch_size": 2, "max_epochs": 4, "num_workers": 0}
    path.write_text(yaml.safe_dump(config))


def digits_to_centre() -> None:
    mnist(train=128, test=32, folder="data/mnist")


def pushed_blocks() -> None:
    episodes = {}
    for number in range(64):
        frames = (RANDOM.random((17, 3, 5, 5)) < 0.1).astype(np.uint8).repeat(10, 2).repeat(10, 3)
        episodes[str(number)] = {
            "obs": frames[:-1],
            "action": RANDOM.integers(20, size=16),
            "next_obs": frames[1:],
        }
    place("data/shapes_train.h5").write_bytes(pickle.dumps(episodes))


def sentence_trees() -> None:
    """Leaves the vocabulary and the word vectors as an earlier run would have."""
    import torch

    known, pretrained, length = 5000, 60000, 10
    for split, count in [("train", 60), ("dev", 10), ("test", 10)]:
        for side in "ab":
            sentences = [words(length, known) for _ in range(count)]
            trees = [
                " ".join(map(str, [0, *(RANDOM.integers(np.arange(1, length)) + 1)])) for _ in range(count)
            ]
            place(f"data/sick/{split}/{side}.toks").write_text("\n".join(sentences) + "\n")
            place(f"data/sick/{split}/{side}.parents").write_text("\n".join(trees) + "\n")
        np.savetxt(f"data/sick/{split}/sim.txt", RANDOM.uniform(1, 5, size=count), fmt="%.1f")
    for name, count in [("sick/sick", known), ("glove/glove.840B.300d", pretrained)]:
        place(f"data/{name}.vocab").write_text("".join(f"w{number}\n" for number in range(count)))
    vectors = torch.from_numpy(RANDOM.standard_normal((pretrained, 300), dtype=np.float32)) * 0.05
    torch.save(vectors, "data/glove/glove.840B.300d.pth")
    torch.save(vectors[: known + 4].clone(), "data/sick/sick_embed.pth")  # with four special words
    Path("checkpoints").mkdir(exist_ok=True)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
