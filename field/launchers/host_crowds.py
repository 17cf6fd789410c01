"""Runs Social-STGCNN on the CPU, though it calls `cuda()`. It also needs the former `from_numpy_matrix`."""

import runpy

import networkx
import torch

networkx.from_numpy_matrix = networkx.from_numpy_array
torch.Tensor.cuda = torch.nn.Module.cuda = lambda self: self
runpy.run_path("train.py", run_name="__main__")
