"""Runs pytorch-fm's example with two workers in place of eight.

It needs the former `np.int`, and imports lmdb for other datasets.
"""

import runpy
import sys
from types import ModuleType

import numpy as np
from torch.utils import data

np.int = int
sys.modules["lmdb"] = ModuleType("lmdb")
loader = data.DataLoader
data.DataLoader = lambda dataset, num_workers, **options: loader(dataset, num_workers=2, **options)
runpy.run_path("examples/main.py", run_name="__main__")
