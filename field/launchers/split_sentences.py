"""Runs the hierarchical attention network without NLTK or tensorboardX.

It needs the former `np.float`, and leaves two biases uninitialised, which are zero here.
"""

import runpy
import sys
from importlib import import_module
from types import ModuleType

import numpy as np
from torch.utils import tensorboard

np.float = float
sys.modules["tensorboardX"] = tensorboard
tokenize = sys.modules["nltk.tokenize"] = ModuleType("nltk.tokenize")
tokenize.sent_tokenize = lambda text: text.split(" . ")
tokenize.word_tokenize = lambda text: text.split()
network = import_module("src.hierarchical_att_model").HierAttNet
build = network.__init__


def build_with_biases(self, *arguments: object) -> None:
    build(self, *arguments)
    self.word_att_net.word_bias.data.zero_()
    self.sent_att_net.sent_bias.data.zero_()


network.__init__ = build_with_biases
runpy.run_path("train.py", run_name="__main__")
