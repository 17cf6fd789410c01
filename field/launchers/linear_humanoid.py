"""Runs TRPO on a linear system of Humanoid's sizes. It is endless, so this exits after 80 episodes."""

import runpy
import sys
from types import ModuleType, SimpleNamespace

import numpy as np


class Environment:
    def __init__(self, name: str) -> None:
        self.controls = np.load("controls.npy")
        self.observation_space = SimpleNamespace(shape=self.controls.shape[:1])
        self.action_space = SimpleNamespace(shape=self.controls.shape[1:])
        self.episodes = 0

    def seed(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)

    def reset(self) -> np.ndarray:
        if self.episodes == 80:
            sys.exit()
        self.episodes += 1
        self.time, self.state = 0, self.random.normal(size=self.observation_space.shape)
        return self.state

    def step(self, action: np.ndarray) -> tuple:
        self.time += 1
        self.state = 0.9 * self.state + self.controls @ action
        return self.state, -float(np.square(self.state).mean()), self.time == 30, {}


gym = sys.modules["gym"] = ModuleType("gym")
gym.make = Environment
runpy.run_path("main.py", run_name="__main__")
