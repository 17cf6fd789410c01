"""Runs LSTNet, which reads its losses as `loss.data[0]` and counts periods with Python 2's division."""

import runpy
from collections.abc import Callable
from importlib import import_module

from torch.nn import functional


def with_one_dimension(loss: Callable) -> Callable:
    return lambda *arguments, **options: loss(*arguments, **options).reshape(1)


def build_with_whole_periods(self, *arguments: object) -> None:
    build(self, *arguments)
    self.pt = int(self.pt)


functional.l1_loss = with_one_dimension(functional.l1_loss)
functional.mse_loss = with_one_dimension(functional.mse_loss)
network = import_module("models.LSTNet").Model
build, network.__init__ = network.__init__, build_with_whole_periods
runpy.run_path("main.py", run_name="__main__")
