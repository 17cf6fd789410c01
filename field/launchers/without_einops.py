"""Runs TS-TCC briefly and without einops. Its settings are fixed in a class."""

import runpy
import sys
from importlib import import_module
from types import ModuleType

from torch import Tensor


def rearrange(tensor: Tensor, pattern: str, h: int | None = None) -> Tensor:
    """Splits the features into `h` heads, or joins the heads again."""
    return tensor.unflatten(2, (h, -1)).transpose(1, 2) if h else tensor.transpose(1, 2).flatten(2)


einops = sys.modules["einops"] = ModuleType("einops")
einops.rearrange = rearrange
einops.repeat = lambda tensor, pattern, b: tensor.expand(b, -1, -1)
module = import_module("config_files.HAR_Configs")
config = module.Config()
config.num_epoch, config.batch_size = 3, 32
config.augmentation.max_seg = 2  # NumPy no longer shuffles segments of unequal lengths
module.Config = lambda: config
runpy.run_path("main.py", run_name="__main__")
