"""Trains AdaIN on the CPU, on small crops in a fixed order, with PyTorch's writer for tensorboardX's."""

import runpy
import sys

import net  # noqa: F401
import numpy as np
import torch
from torch.utils import tensorboard
from torchvision import transforms

device, crop = torch.device, transforms.RandomCrop


def cpu_once(name: str) -> torch.device:
    # The script's first use of `torch.device` names CUDA. Its imports are done by now.
    torch.device = device
    return device("cpu")


sys.modules["tensorboardX"] = tensorboard
transforms.RandomCrop = lambda size: crop(64)
# Its sampler reseeds from the system after each pass.
np.random.seed = lambda seed=None, reseed=np.random.seed: None if seed is None else reseed(seed)
torch.device = cpu_once
runpy.run_path("train.py", run_name="__main__")
