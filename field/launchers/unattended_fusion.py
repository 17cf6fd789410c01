"""Runs Multimodal-Transformer without waiting for a key at the end.

It also gives ReduceLROnPlateau its former `verbose`, and expects a clone to be contiguous.
"""

import builtins
import runpy

from modules import position_embedding
from torch.optim import lr_scheduler

plateau, positions = lr_scheduler.ReduceLROnPlateau, position_embedding.make_positions
lr_scheduler.ReduceLROnPlateau = lambda *arguments, verbose, **options: plateau(*arguments, **options)
position_embedding.make_positions = lambda tensor, *rest: positions(tensor.contiguous(), *rest)
builtins.input = print
runpy.run_path("main.py", run_name="__main__")
