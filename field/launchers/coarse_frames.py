"""Trains ConvLSTM-PyTorch with narrow, coarse cells on a few clips, and on the CPU, though it calls `cuda()`.

It also imports tensorboardX, and needs the former `np.Inf` and ReduceLROnPlateau's former `verbose`.
"""

import runpy
import sys
from importlib import import_module

import numpy as np
import torch
from torch.optim import lr_scheduler

sys.modules["tensorboardX"] = import_module("torch.utils.tensorboard")
np.Inf = np.inf
plateau = lr_scheduler.ReduceLROnPlateau
lr_scheduler.ReduceLROnPlateau = lambda *arguments, verbose, **options: plateau(*arguments, **options)
torch.Tensor.cuda = torch.nn.Module.cuda = lambda self: self
# The script makes the first GPU visible again.
torch.cuda.is_available = lambda: False

import_module("data.mm").MovingMNIST.__len__ = lambda self: 16 if self.is_train else 4
cell, layers = import_module("ConvRNN").CGRU_cell, import_module("net_params")
layers.convlstm_encoder_params = layers.convlstm_decoder_params = None
layers.convgru_encoder_params = [
    [{"conv1_leaky_1": [1, 8, 4, 4, 0]}, *({f"conv{stage}_leaky_1": [32, 8, 3, 2, 1]} for stage in (2, 3))],
    [cell((side, side), 8, 3, 32) for side in (16, 8, 4)],
]
layers.convgru_decoder_params = [
    [
        *({f"deconv{stage}_leaky_1": [32, 8, 4, 2, 1]} for stage in (1, 2)),
        {"deconv3_leaky_1": [32, 1, 4, 4, 0]},
    ],
    [cell((side, side), 8, 3, 32) for side in (4, 8, 16)],
]
runpy.run_path("main.py", run_name="__main__")
