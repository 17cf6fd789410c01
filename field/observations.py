"""Writes synthetic observations: digits, formulas, videos, edits of pages, embryos and photographs.

Usage, in the folder where the program runs: observations.py NAME
"""

import pickle
import sys

import numpy as np
from data import RANDOM, mnist, place, words
from samples import picture


def digits_to_bag() -> None:
    mnist(train=1000, test=1000)


def formulas() -> None:
    import torch
    from build_vocab import Vocab
    from model import Im2LatexModel

    torch.manual_seed(0)
    vocabulary = Vocab()
    for number in range(200):
        vocabulary.add_sign(f"w{number}")
    place("data/vocab.pkl").write_bytes(pickle.dumps(vocabulary))
    for split, count in [("train", 32), ("validate", 8)]:
        torch.save([(torch.rand(3, 32, 96), words(10, 200)) for _ in range(count)], f"data/{split}.pkl")
    weights = Im2LatexModel(len(vocabulary), 80, 256).state_dict()
    moments = [[torch.zeros_like(weight) for weight in weights.values()] for _ in range(2)]
    torch.save({"model_state_dict": weights, "optimizer_state_dict": moments}, "data/pretrained.pt")


def cooking_videos() -> None:
    place("data/gtea/mapping.txt").write_text("".join(f"{number} action{number}\n" for number in range(11)))
    for split, count in [("train", 5), ("test", 3)]:
        names = [f"{split}{number}" for number in range(count)]
        place(f"data/gtea/splits/{split}.split1.bundle").write_text(
            "".join(f"{name}.txt\n" for name in names)
        )
        for name in names:
            np.save(place(f"data/gtea/features/{name}.npy"), RANDOM.random((2048, 256), dtype=np.float32))
            frames = RANDOM.integers(11, size=8).repeat(32)
            place(f"data/gtea/groundTruth/{name}.txt").write_text("".join(f"action{n}\n" for n in frames))


def page_edits() -> None:
    # Users are 1 to 1000 and pages 1001 to 2000. Node 0 and edge 0 are padding.
    edits = 2000
    users, pages = RANDOM.integers(1, 1001, edits), RANDOM.integers(1001, 2001, edits)
    pages[0] = 2000
    rows = [f"{users[n]},{pages[n]},{10 * (n + 1)},0,{n + 1}\n" for n in range(edits)]
    place("data/ml_wikipedia.csv").write_text("u,i,ts,label,idx\n" + "".join(rows))
    np.save("data/ml_wikipedia.npy", RANDOM.normal(size=(edits + 1, 172)))
    np.save("data/ml_wikipedia_node.npy", np.zeros((2001, 172)))


def embryos() -> None:
    from scipy.io import savemat

    stages = np.arange(384) % 5
    views = {
        name: RANDOM.random((5, width))[stages] + RANDOM.normal(scale=0.1, size=(384, width))
        for name, width in [("X1", 1750), ("X2", 79)]
    }
    savemat(place("data/BDGP.mat"), {**views, "Y": stages[None]})


def photographs_to_corrupt() -> None:
    import torch
    from torchvision.models import resnet34

    for split, count in [("train", 64), ("valid", 4)]:
        for number in range(count):
            picture(f"../data/{split}/{number}.jpg", (640, 640))
    torch.manual_seed(0)
    torch.save(resnet34().state_dict(), place("../ckpts/resnet34.pth"))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
