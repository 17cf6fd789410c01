"""Trains nerf-pytorch for 60 iterations of its 200,000, and on the CPU, though its script asks for a GPU.

Pillow stands in for imageio, and argparse for ConfigArgParse. It also imports OpenCV.
"""

import argparse
import sys
from importlib import import_module
from types import ModuleType

import numpy as np
from PIL import Image
from tqdm import trange


class Parser(argparse.ArgumentParser):
    def add_argument(self, *names: str, is_config_file: bool = False, **options: object) -> argparse.Action:
        return super().add_argument(*names, **options)


for name in ("configargparse", "cv2", "imageio"):
    sys.modules[name] = ModuleType(name)
sys.modules["configargparse"].ArgumentParser = Parser
sys.modules["imageio"].imread = lambda path: np.array(Image.open(path))
sys.modules["imageio"].imwrite = lambda path, pixels: Image.fromarray(pixels).save(path)
program = import_module("run_nerf")
program.trange = lambda start, stop: trange(start, start + 60)
program.train()
