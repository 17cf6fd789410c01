"""Runs FixMatch on the CPU, with a shallower network, on files that lack CIFAR's checksums.

It needs the former `np.int`, and the former `next` method of a loader's iterator.
"""

from argparse import Namespace
from importlib import import_module

import numpy as np
import torch
from torch.utils.data import dataloader
from torchvision.datasets import cifar


def seed_and_use_cpu(arguments: Namespace) -> None:
    arguments.device = torch.device("cpu")
    seed(arguments)


np.int = int
dataloader._BaseDataLoaderIter.next = dataloader._BaseDataLoaderIter.__next__
cifar.check_integrity = lambda *arguments: True
cifar.CIFAR10.download = lambda self: None
train, networks = import_module("train"), import_module("models.wideresnet")
seed, build = train.set_seed, networks.build_wideresnet
train.set_seed = seed_and_use_cpu
networks.build_wideresnet = lambda depth, **options: build(depth=10, **options)
train.main()
