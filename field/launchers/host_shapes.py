"""Trains DeepSDF on the CPU. It always calls `cuda()`, and imports mesh libraries unused."""

import runpy
import sys
from types import ModuleType

import torch

for name in ("plyfile", "skimage", "skimage.measure", "trimesh"):
    sys.modules[name] = ModuleType(name)
torch.Tensor.cuda = torch.nn.Module.cuda = lambda self: self
runpy.run_path("train_deep_sdf.py", run_name="__main__")
