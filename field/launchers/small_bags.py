"""Draws AttentionDeepMIL's bags from 1000 digits in its own folder. It also needs the former `np.int`."""

import runpy

import numpy as np
from dataloader import MnistBags
from torchvision import datasets

digits, create_bags = datasets.MNIST, MnistBags._create_bags


def from_few_digits(self: MnistBags) -> tuple[list, list]:
    self.num_in_train = self.num_in_test = 1000
    return create_bags(self)


np.int = lambda array: int(array.item())
datasets.MNIST = lambda root, download, **options: digits("data", **options)
MnistBags._create_bags = from_few_digits
runpy.run_path("main.py", run_name="__main__")
