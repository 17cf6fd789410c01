"""Runs the forecasting experiments, which use a name that NumPy 2 dropped."""

import runpy

import numpy as np

vars(np)["Inf"] = np.inf
runpy.run_path("run_longExp.py", run_name="__main__")
