"""Writes synthetic measurements: of servers, check-ins, speakers, walkers and cameras.

Usage, in the folder where the program runs: measurements.py NAME
"""

import pickle
import sys
from importlib import import_module

import numpy as np
from data import RANDOM, place
from samples import picture


def server_metrics() -> None:
    for split, count in [("train", 2000), ("test", 600)]:
        waves = np.sin(np.arange(count)[:, None] / RANDOM.uniform(3, 40, size=38))
        np.save(place(f"dataset/SMD_{split}.npy"), waves + RANDOM.normal(scale=0.1, size=waves.shape))
    np.save("dataset/SMD_test_label.npy", RANDOM.random(600) < 0.05)


def check_ins() -> None:
    users, places = 3000, 6000
    # Each user has two places of their own, so that none is left without a visitor.
    others = RANDOM.integers(places, size=(users, 4))
    visits = np.column_stack([np.arange(places).reshape(users, 2), others])
    for split, rows in [("train", visits[:, :4]), ("test", visits[:450, 4:])]:
        lines = (" ".join(map(str, [user, *row])) + "\n" for user, row in enumerate(rows))
        place(f"../data/gowalla/{split}.txt").write_text("".join(lines))


def spoken_reviews() -> None:
    import torch

    shapes = {"text": (30, 300), "audio": (120, 74), "vision": (100, 35), "labels": (1, 1)}
    splits = {
        split: {name: RANDOM.normal(size=(count, *shape)) for name, shape in shapes.items()}
        for split, count in [("train", 108), ("valid", 24), ("test", 24)]
    }
    place("data/mosei_senti_data_noalign.pkl").write_bytes(pickle.dumps(splits))
    torch.manual_seed(0)
    weights = {"proj_l.weight": torch.randn(30, 300, 1) / 17, "words.weight": torch.full((80_000, 300), 0.01)}
    torch.save(weights, place("pre_trained_models/text_only.pt"))


def walkers() -> None:
    # A scene is 20 frames in a row. Someone enters in every other frame, and stays for 30 to 50.
    for split, frames in [("train", 51), ("val", 27)]:
        rows = []
        for walker, entry in enumerate(range(-50, frames, 2)):
            moves = RANDOM.normal(RANDOM.normal(scale=0.2, size=2), 0.05, size=(RANDOM.integers(30, 51), 2))
            path = RANDOM.uniform(0, 15, size=2) + moves.cumsum(axis=0)
            rows += [(frame, walker, *at) for frame, at in enumerate(path, entry) if 0 <= frame < frames]
        np.savetxt(place(f"datasets/eth/{split}/square.txt"), sorted(rows), fmt="%.4f", delimiter="\t")


def thumbnails_to_distil() -> None:
    import torch

    folder = "datasets/cifar-10-batches-py"
    # The training set must have as many pictures of each class.
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        batch = {"data": RANDOM.integers(256, size=(40, 3072), dtype=np.uint8), "labels": [*range(10)] * 4}
        place(f"{folder}/{name}").write_bytes(pickle.dumps(batch))
    place(f"{folder}/batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
    torch.manual_seed(0)
    for name in ["student", "teacher"]:
        network = import_module("network").define_tsnet("resnet20", 10, cuda=False)
        torch.save({"net": network.state_dict()}, f"{name}.pt")


def dim_photographs() -> None:
    for number in range(40):
        picture(f"data/train_data/{number}.jpg", (1024, 768))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
