"""Runs PyTorch-BYOL on a folder of pictures, in place of STL-10 in its author's home, with undated logs."""

import runpy
from functools import partial

from torch.utils import tensorboard
from torchvision import datasets

datasets.STL10 = lambda root, split, download, transform: datasets.ImageFolder("pictures", transform)
tensorboard.SummaryWriter = partial(tensorboard.SummaryWriter, "runs")
runpy.run_path("main.py", run_name="__main__")
