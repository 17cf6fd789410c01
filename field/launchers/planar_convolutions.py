"""Runs Graph WaveNet, which gives Conv1d the two-dimensional kernels that it formerly accepted."""

import runpy

from torch import nn

nn.Conv1d = nn.Conv2d
runpy.run_path("train.py", run_name="__main__")
