"""Runs Anomaly-Transformer on the CPU, though it calls `cuda()`. It also needs the former `np.Inf`."""

import runpy

import numpy as np
import torch

np.Inf = np.inf
torch.Tensor.cuda = lambda self: self
runpy.run_path("main.py", run_name="__main__")
