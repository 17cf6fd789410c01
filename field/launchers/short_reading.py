"""Trains crnn-pytorch briefly. Its script has fixed settings, and imports OpenCV without using it."""

import runpy
import sys
from types import ModuleType

from config import train_config

sys.modules["cv2"] = ModuleType("cv2")
train_config.update(data_dir="words", img_width=48, epochs=3, train_batch_size=2, eval_batch_size=4)
train_config.update(show_interval=5, valid_interval=5, save_interval=15, cpu_workers=1)
runpy.run_path("train.py", run_name="__main__")
