"""Runs C-SWM on a pickle in place of an HDF5 file, and gives a loader's iterator its former `next` method."""

import pickle
import runpy
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

from torch.utils.data.dataloader import _BaseDataLoaderIter

sys.modules["h5py"] = SimpleNamespace(
    File=lambda name, mode: nullcontext(pickle.loads(Path(name).read_bytes()))
)
_BaseDataLoaderIter.next = _BaseDataLoaderIter.__next__
runpy.run_path("train.py", run_name="__main__")
