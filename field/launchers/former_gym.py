"""Runs TD3 on Gymnasium behind Gym's former interface, with episodes of 25 steps."""

import runpy
import sys
from types import ModuleType

import gymnasium
import numpy as np


class Environment:
    _max_episode_steps = 25

    def __init__(self, name: str) -> None:
        self.inner = gymnasium.make(name, max_episode_steps=self._max_episode_steps)
        self.action_space, self.observation_space = self.inner.action_space, self.inner.observation_space

    def seed(self, seed: int) -> None:
        self.inner.reset(seed=seed)

    def reset(self) -> np.ndarray:
        return self.inner.reset()[0]

    def step(self, action: np.ndarray) -> tuple:
        state, reward, ended, cut_short, details = self.inner.step(action)
        return state, reward, ended or cut_short, details


gym = sys.modules["gym"] = ModuleType("gym")
gym.make = Environment
runpy.run_path("main.py", run_name="__main__")
