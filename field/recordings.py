"""Writes synthetic recordings: of particles, sensors, viewers' ratings, scanned surfaces and cameras.

Usage, in the folder where the program runs: recordings.py NAME
"""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
from data import RANDOM, mnist, place


def springs() -> None:
    Path("logs").mkdir(exist_ok=True)
    for split, count, length in [("train", 80, 49), ("valid", 24, 49), ("test", 24, 99)]:
        velocities = RANDOM.normal(size=(count, length, 2, 5)).cumsum(axis=1)
        np.save(place(f"data/vel_{split}_springs5.npy"), velocities)
        np.save(f"data/loc_{split}_springs5.npy", velocities.cumsum(axis=1))
        np.save(f"data/edges_{split}_springs5.npy", RANDOM.integers(2, size=(count, 5, 5)))


def waves() -> None:
    # From 50 series on, the classifier is tuned in five more processes.
    labels = np.arange(48) % 3
    for split in ("TRAIN", "TEST"):
        series = np.sin(np.outer(labels + 1, np.arange(128)) / 8) + RANDOM.normal(size=(48, 128)) / 4
        path = place(f"datasets/UCR/Waves/Waves_{split}.tsv")
        np.savetxt(path, np.column_stack([labels, series]), delimiter="\t")


def ratings() -> None:
    # Each film has its own rating, so validation keeps improving and training is not stopped early.
    Path("chkpt").mkdir()
    users, films = RANDOM.integers(1, 6041, size=30_720), RANDOM.integers(1, 3901, size=30_720)
    rows = np.column_stack([users, films, 1 + films % 5])
    np.savetxt("ratings.csv", rows, fmt="%d", delimiter=",", header="userId,movieId,rating", comments="")


def spheres() -> None:
    names = [f"sphere{number}" for number in range(48)]
    for name in names:
        directions = RANDOM.normal(size=(20_000, 3))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        radius, gaps = RANDOM.uniform(0.3, 0.8), RANDOM.uniform(0, 0.1, size=(20_000, 1))
        outside, inside = (np.hstack([directions * (radius + gap), gap]) for gap in (gaps, -gaps))
        path = place(f"data/SdfSamples/shapes/spheres/{name}.npz")
        np.savez(path, pos=outside.astype(np.float32), neg=inside.astype(np.float32))
    Path("split.json").write_text(json.dumps({"shapes": {"spheres": names}}))
    specs = json.loads(Path("examples/chairs/specs.json").read_text())
    specs["NetworkSpecs"]["dims"] = [256] * 8
    specs |= {"Description": "spheres", "TrainSplit": "split.json", "CodeLength": 64, "NumEpochs": 4}
    specs |= {"SamplesPerScene": 512, "ScenesPerBatch": 4, "DataLoaderThreads": 0, "LogFrequency": 2}
    place("short/specs.json").write_text(json.dumps(specs))


def digits_to_search() -> None:
    mnist(train=96, test=8)


def thumbnails() -> None:
    import torch
    from torchvision.models import resnet34

    folder = "data/cifar-10-batches-py"
    for name, count in [*((f"data_batch_{number}", 130) for number in range(1, 6)), ("test_batch", 16)]:
        pixels = RANDOM.integers(256, size=(count, 3072), dtype=np.uint8)
        batch = {"data": pixels, "labels": [number % 10 for number in range(count)]}
        place(f"{folder}/{name}").write_bytes(pickle.dumps(batch))
    place(f"{folder}/batches.meta").write_bytes(pickle.dumps({"label_names": list("0123456789")}))
    torch.manual_seed(0)
    torch.save(resnet34().state_dict(), "resnet34.pth")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
