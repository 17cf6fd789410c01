"""Runs NRI, which reads its losses as `loss.data[0]` and needs the former `np.float`."""

import runpy
from collections.abc import Callable
from importlib import import_module

import numpy as np
from torch.nn import functional


def with_one_dimension(loss: Callable) -> Callable:
    return lambda *arguments: loss(*arguments).reshape(1)


np.float = float
utils = import_module("utils")
utils.nll_gaussian = with_one_dimension(utils.nll_gaussian)
utils.kl_categorical_uniform = with_one_dimension(utils.kl_categorical_uniform)
functional.mse_loss = with_one_dimension(functional.mse_loss)
runpy.run_path("train.py", run_name="__main__")
