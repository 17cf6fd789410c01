"""Runs PlaNet on pictures of Gymnasium's pendulum, behind Gym's former interface.

Pillow draws and resizes the pictures. The program's Plotly charts and OpenCV videos are not written.
Its TorchScript modules run as plain ones, since `jit.script_method` is gone.
"""

import runpy
import sys
from types import ModuleType, SimpleNamespace

import gymnasium
import numpy as np
import torch
from PIL import Image, ImageDraw


class Pendulum:
    def __init__(self, name: str) -> None:
        self.inner = gymnasium.make("Pendulum-v1")
        self.action_space, self.close = self.inner.action_space, self.inner.close

    def seed(self, seed: int) -> None:
        self.inner.reset(seed=seed)
        self.action_space.seed(seed)

    def reset(self) -> np.ndarray:
        return self.inner.reset()[0]

    def step(self, action: np.ndarray) -> tuple:
        state, reward, ended, cut_short, details = self.inner.step(action)
        return state, reward, ended or cut_short, details

    def render(self, mode: str) -> np.ndarray:
        angle = self.inner.unwrapped.state[0]
        picture = Image.new("RGB", (500, 500), "white")
        tip = (250 - 120 * np.sin(angle), 250 - 120 * np.cos(angle))
        ImageDraw.Draw(picture).line([(250, 250), tip], fill="brown", width=24)
        return np.array(picture)


def provide(name: str, **contents: object) -> None:
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(contents)


def ignore(*arguments: object, **options: object) -> None:
    pass


def resize(pixels: np.ndarray, size: tuple[int, int], interpolation: Image.Resampling) -> np.ndarray:
    return np.array(Image.fromarray(pixels).resize(size, interpolation))


torch.jit.ScriptModule, torch.jit.script_method = torch.nn.Module, lambda method: method
provide("gym", make=Pendulum, logger=SimpleNamespace(set_level=ignore))
provide(
    "cv2",
    resize=resize,
    INTER_LINEAR=Image.Resampling.BILINEAR,
    VideoWriter=lambda *arguments: SimpleNamespace(write=ignore, release=ignore),
    VideoWriter_fourcc=ignore,
)
provide("plotly", offline=SimpleNamespace(plot=ignore))
provide("plotly.graph_objs", Scatter=dict)
provide("plotly.graph_objs.scatter", Line=dict)
runpy.run_path("main.py", run_name="__main__")
