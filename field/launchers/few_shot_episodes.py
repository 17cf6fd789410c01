"""Runs the prototypical network, which asks NumPy 1 for an array and imports six only to download."""

import runpy
from types import SimpleNamespace

import numpy as np
import omniglot_dataset

omniglot_dataset.OmniglotDataset.download = lambda self: None
omniglot_dataset.np = SimpleNamespace(float32=np.float32, array=lambda x, dtype, copy: np.asarray(x, dtype))
runpy.run_path("train.py", run_name="__main__")
