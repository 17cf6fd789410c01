"""Runs the search of pt.darts on the CPU, with two nodes in each cell, and without its plots.

Its accuracy takes a flat view of what `eq` returns, which used to be contiguous.
"""

import sys
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import torch
from torch.utils import tensorboard

sys.modules["tensorboardX"] = tensorboard
sys.modules["visualize"] = SimpleNamespace(plot=lambda *arguments: None)
torch.cuda.set_device = lambda device: None
torch.Tensor.eq = lambda self, other: torch.eq(self, other).contiguous()
search = import_module("search")
search.device = torch.device("cpu")
search.SearchCNNController = partial(search.SearchCNNController, n_nodes=2)
search.main()
