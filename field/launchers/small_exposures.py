"""Trains Zero-DCE on pictures of 96 pixels a side, and on the CPU, though it calls `cuda()`.

It also imports OpenCV, and needs the former `Image.ANTIALIAS`.
"""

import runpy
import sys
from importlib import import_module
from types import ModuleType

import torch
from PIL import Image

sys.modules["cv2"] = ModuleType("cv2")
Image.ANTIALIAS = Image.Resampling.LANCZOS
torch.Tensor.cuda = torch.nn.Module.cuda = lambda self: self
pictures = import_module("dataloader").lowlight_loader
build = pictures.__init__


def build_small(self: torch.utils.data.Dataset, folder: str) -> None:
    build(self, folder)
    self.size = 96


pictures.__init__ = build_small
runpy.run_path("lowlight_train.py", run_name="__main__")
