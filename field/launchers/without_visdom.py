"""Runs a main.py that imports Visdom even when it is told to draw nothing."""

import runpy
import sys
from types import ModuleType

sys.modules["visdom"] = ModuleType("visdom")
runpy.run_path("main.py", run_name="__main__")
