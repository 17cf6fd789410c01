"""Runs TS2Vec on the CPU. Its script takes only a GPU's number, and imports bottleneck for another task."""

import runpy
import sys
from importlib import import_module
from types import ModuleType

import_module("pandas")  # which would otherwise try to use the empty module
sys.modules["bottleneck"] = ModuleType("bottleneck")
utils = import_module("utils")
start = utils.init_dl_program
utils.init_dl_program = lambda gpu, **options: start("cpu", **options)
runpy.run_path("train.py", run_name="__main__")
