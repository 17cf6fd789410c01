"""Runs the headline classifier with smaller settings, and PyTorch's writer in place of tensorboardX's."""

import runpy
import sys

from models import TextRNN_Att
from torch.utils import tensorboard


class Short(TextRNN_Att.Config):
    def __init__(self, dataset: str, embedding: str) -> None:
        super().__init__(dataset, embedding)
        self.num_epochs, self.batch_size, self.hidden_size = 2, 8, 64


sys.modules["tensorboardX"] = tensorboard
TextRNN_Att.Config = Short
runpy.run_path("run.py", run_name="__main__")
