"""Runs a train.py that gives ReduceLROnPlateau its former `verbose`, and may import OpenEXR unused."""

import runpy
import sys
from types import ModuleType

from torch.optim import lr_scheduler

plateau = lr_scheduler.ReduceLROnPlateau
lr_scheduler.ReduceLROnPlateau = lambda *arguments, verbose, **options: plateau(*arguments, **options)
for name in ("OpenEXR", "Imath"):
    sys.modules[name] = ModuleType(name)
runpy.run_path("train.py", run_name="__main__")
