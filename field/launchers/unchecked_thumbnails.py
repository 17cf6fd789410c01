"""Runs Knowledge-Distillation-Zoo on files that lack CIFAR-10's checksums, so that nothing is downloaded.

It also imports a loss that it does not have and the former `zero_gradients`, and expects a comparison's
result to be contiguous.
"""

import runpy
import sys
from types import ModuleType

import torch
from torchvision.datasets import cifar

missing = sys.modules["kd_losses.kdsvd"] = ModuleType("kd_losses.kdsvd")
missing.KDSVD = None
sys.modules["torch.autograd.gradcheck"].zero_gradients = None
equal = torch.Tensor.eq
torch.Tensor.eq = lambda self, other: equal(self, other).contiguous()
cifar.check_integrity = lambda *arguments: True
runpy.run_path("train_crd.py", run_name="__main__")
