"""Runs TGN, which samples from a set, as Python allowed before 3.11."""

import random
import runpy

sample = random.sample
random.sample = lambda population, k: sample(tuple(population), k)
runpy.run_path("train_self_supervised.py", run_name="__main__")
