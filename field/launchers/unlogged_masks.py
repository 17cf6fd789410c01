"""Runs Pytorch-UNet without Weights & Biases, and with one loader worker in place of one for each core."""

import os
import runpy
import sys
from types import ModuleType, SimpleNamespace


def ignore(*arguments: object, **options: object) -> None:
    pass


wandb = sys.modules["wandb"] = ModuleType("wandb")
wandb.init = lambda **options: SimpleNamespace(config={}, log=ignore)
wandb.Histogram = wandb.Image = ignore
os.cpu_count = lambda: 1
runpy.run_path("train.py", run_name="__main__")
