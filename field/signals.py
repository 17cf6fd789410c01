"""Writes synthetic speech, sentences and views.

Usage, in the folder where the program runs: signals.py NAME
"""

import gzip
import json
import pickle
import struct
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from data import RANDOM, place, words


def digits_to_move() -> None:
    digits = struct.pack(">4i", 2051, 100, 28, 28) + RANDOM.bytes(100 * 28 * 28)
    place("data/train-images-idx3-ubyte.gz").write_bytes(gzip.compress(digits))


def two_speakers() -> None:
    from scipy.io import wavfile

    rate = 8000
    for split, count, seconds in [("tr", 12, 4), ("cv", 3, 2)]:
        first, second = RANDOM.normal(scale=0.1, size=(2, count, seconds * rate)).astype(np.float32)
        for name, sounds in [("s1", first), ("s2", second), ("mix", first + second)]:
            index = []
            for number, sound in enumerate(sounds):
                path = place(f"speech/{split}/{name}/{number}.wav")
                wavfile.write(path, rate, sound)
                index.append([str(path), len(sound)])
            Path(f"speech/{split}/{name}.json").write_text(json.dumps(index))


def spoken_requests() -> None:
    import torch
    from transformers import BertConfig, BertModel

    intents, slots = ["UNK", "flight", "fare", "airline"], ["PAD", "UNK", "O", "B-city", "B-day"]
    place("data/atis/intent_label.txt").write_text("\n".join(intents))
    place("data/atis/slot_label.txt").write_text("\n".join(slots))
    for split, count in [("train", 320), ("dev", 128), ("test", 128)]:
        lengths = RANDOM.integers(5, 20, size=count)
        columns = {
            "seq.in": [words(length, 3000) for length in lengths],
            "seq.out": [" ".join(RANDOM.choice(slots[2:], length)) for length in lengths],
            "label": RANDOM.choice(intents[1:], count),
        }
        for name, lines in columns.items():
            place(f"data/atis/{split}/{name}").write_text("\n".join(lines))
    # A folder with the model's name is found before the hub is asked.
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{number}" for number in range(3000))]
    place("bert-base-uncased/vocab.txt").write_text("\n".join(vocabulary))
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(vocabulary), **sizes)).save_pretrained("bert-base-uncased")


def translations() -> None:
    vocabulary = 3000

    def sentence() -> list[int]:
        return RANDOM.integers(1, vocabulary, size=RANDOM.integers(20, 41)).tolist()

    contents = {"settings": SimpleNamespace(max_len=40), "vocabulary": vocabulary}
    for split, count in [("train", 192), ("valid", 48)]:
        contents[split] = [(sentence(), sentence()) for _ in range(count)]
    Path("pairs.pkl").write_bytes(pickle.dumps(contents))


def posed_views() -> None:
    from PIL import Image

    for split, count in [("train", 16), ("val", 1), ("test", 2)]:
        frames = []
        for number, angle in enumerate(RANDOM.uniform(0, 2 * np.pi, count)):
            pixels = RANDOM.integers(256, size=(24, 24, 4), dtype=np.uint8)
            Image.fromarray(pixels).save(place(f"scene/{split}/{number}.png"))
            # The camera is on a circle of radius 4, and faces its centre.
            cos, sin = np.cos(angle), np.sin(angle)
            pose = [[cos, 0, sin, 4 * sin], [0, 1, 0, 0], [-sin, 0, cos, 4 * cos], [0, 0, 0, 1]]
            frames.append({"file_path": f"{split}/{number}", "transform_matrix": pose})
        index = {"camera_angle_x": 0.7, "frames": frames}
        Path(f"scene/transforms_{split}.json").write_text(json.dumps(index))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
