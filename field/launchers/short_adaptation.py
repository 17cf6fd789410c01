"""Runs DANN for 4 epochs in place of 100, with smaller batches and no workers. Its settings are fixed.

It calls `cuda()` whether or not there is a GPU, and needs the former `next()` of a loader's iterator.
"""

import runpy

import torch
from torch.utils import data

if not torch.cuda.is_available():
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self: self
data.dataloader._BaseDataLoaderIter.next = lambda self: next(self)
loader = data.DataLoader
data.DataLoader = lambda dataset, shuffle, **options: loader(dataset, batch_size=16, shuffle=shuffle)
runpy.run_path("main.py", {"range": lambda count: range(4 if count == 100 else count)}, "__main__")
