"""Gives LightGCN PyTorch's SummaryWriter in place of tensorboardX's."""

import runpy
import sys

from torch.utils import tensorboard

sys.modules["tensorboardX"] = tensorboard
runpy.run_path("main.py", run_name="__main__")
