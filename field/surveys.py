"""Writes synthetic surveys: of road speeds, cars, chairs, human poses and molecules.

Usage, in the folder where the program runs: surveys.py NAME
"""

import pickle
import sys

import numpy as np
from data import RANDOM, place
from samples import picture


def road_speeds() -> None:
    sensors = 48
    for split, count in [("train", 120), ("val", 32), ("test", 32)]:
        past, future = RANDOM.uniform(20, 70, size=(2, count, 12, sensors, 2))
        np.savez(place(f"data/METR-LA/{split}.npz"), x=past, y=future)
    roads = np.maximum(RANDOM.random((sensors, sensors)) < 0.1, np.eye(sensors)).astype(np.float32)
    numbers = {str(number): number for number in range(sensors)}
    place("data/sensor_graph/adj_mx.pkl").write_bytes(pickle.dumps((list(numbers), numbers, roads)))


def cars() -> None:
    from PIL import Image

    for number in range(33):
        picture(f"data/imgs/{number}.jpg", (960, 960))
        mask = Image.fromarray(RANDOM.integers(2, size=(6, 6), dtype=np.uint8))
        mask.resize((960, 960), Image.Resampling.NEAREST).save(place(f"data/masks/{number}_mask.png"))


def chairs() -> None:
    for number in range(1600):
        picture(f"data/3DChairs/images/{number}.jpg", (64, 64))


def poses() -> None:
    joints, keypoints = {}, {}
    for subject in ("S1", "S5", "S9"):
        joints[subject] = {"Walking": RANDOM.normal(scale=0.3, size=(240, 32, 3)).astype(np.float32)}
        cameras = RANDOM.uniform(300, 700, size=(4, 240, 17, 2)).astype(np.float32)
        keypoints[subject] = {"Walking": list(cameras)}
    metadata = {"keypoints_symmetry": [[4, 5, 6, 11, 12, 13], [1, 2, 3, 14, 15, 16]]}
    np.savez(place("data/data_3d_h36m.npz"), positions_3d=np.array(joints))
    np.savez("data/data_2d_h36m_gt.npz", positions_2d=np.array(keypoints), metadata=np.array(metadata))


def conformers() -> None:
    for split, count in [("train", 192), ("valid", 24), ("test", 24)]:
        present = np.arange(20) < RANDOM.integers(12, 21, size=(count, 1))
        np.savez(
            place(f"qm9/temp/qm9/{split}.npz"),
            charges=RANDOM.choice([1, 6, 7, 8, 9], size=(count, 20)) * present,
            positions=RANDOM.normal(size=(count, 20, 3)) * present[..., None],
            homo=RANDOM.normal(-0.24, 0.02, size=count),
        )


if __name__ == "__main__":
    globals()[sys.argv[1]]()
