"""Trains a shallower ASFormer for 10 epochs.

Its script has fixed settings, imports seaborn, and gives ReduceLROnPlateau its former `verbose`.
"""

import runpy
import sys
from importlib import import_module
from types import ModuleType

from torch.optim import lr_scheduler

sys.modules["seaborn"] = ModuleType("seaborn")
plateau = lr_scheduler.ReduceLROnPlateau
lr_scheduler.ReduceLROnPlateau = lambda *arguments, verbose, **options: plateau(*arguments, **options)
trainer = import_module("model").Trainer
build, train = trainer.__init__, trainer.train
trainer.__init__ = lambda self, layers, *rest: build(self, 5, *rest)
trainer.train = lambda self, folder, videos, epochs, *rest: train(self, folder, videos, 10, *rest)
runpy.run_path("main.py", run_name="__main__")
