"""Runs slot-attention-pytorch, whose dataset lacks its folder and the name that the script imports."""

import runpy
from importlib import import_module

dataset = import_module("dataset")
dataset.your_path = "scenes"
dataset.CLEVR = dataset.PARTNET
runpy.run_path("train.py", run_name="__main__")
