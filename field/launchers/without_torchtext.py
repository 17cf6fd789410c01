"""Trains attention-is-all-you-need-pytorch on numbered words, with stand-ins for torchtext and dill."""

import pickle
import random
import runpy
import sys
from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import BinaryIO

import torch
from torch.nn.utils.rnn import pad_sequence


class Vocabulary(list):
    stoi = {"<blank>": 0}


class Batches:
    def __init__(self, pairs: list, batch_size: int, device: torch.device, train: bool = False) -> None:
        self.pairs, self.size, self.train = pairs, batch_size, train

    def __len__(self) -> int:
        return len(self.pairs) // self.size

    def __iter__(self) -> Iterator[SimpleNamespace]:
        if self.train:
            random.shuffle(self.pairs)
        for start in range(0, len(self.pairs), self.size):
            sides = zip(*self.pairs[start : start + self.size], strict=True)
            source, target = (pad_sequence([torch.tensor(words) for words in side]) for side in sides)
            yield SimpleNamespace(src=source, trg=target)


def load(file: BinaryIO) -> dict:
    contents = pickle.load(file)
    field = SimpleNamespace(vocab=Vocabulary(range(contents["vocabulary"])))
    return contents | {"vocab": {"src": field, "trg": field}}


for name in ("dill", "torchtext", "torchtext.data", "torchtext.datasets"):
    sys.modules[name] = ModuleType(name)
sys.modules["dill"].load = load
data = sys.modules["torchtext.data"]
data.Dataset, data.BucketIterator = lambda examples, fields: examples, Batches
data.Field = sys.modules["torchtext.datasets"].TranslationDataset = None
runpy.run_path("train.py", run_name="__main__")
