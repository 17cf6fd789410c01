"""Trains Conv-TasNet on the CPU, though it saves only through DataParallel. SciPy stands in for librosa."""

import runpy
import sys
from types import ModuleType

import torch
from scipy.io import wavfile

librosa = sys.modules["librosa"] = ModuleType("librosa")
librosa.load = lambda path, sr: wavfile.read(path)[::-1]
torch.Tensor.cuda = torch.nn.Module.cuda = lambda self: self
runpy.run_path("train.py", run_name="__main__")
