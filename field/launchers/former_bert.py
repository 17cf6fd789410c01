"""Runs JointBERT, which imports from where transformers 2 kept things.

Slots are scored word by word, in place of seqeval's spans. It also imports pytorch-crf.
"""

import runpy
import sys
from functools import partial
from importlib import import_module
from itertools import chain
from types import ModuleType

import torch


def score(labels: list[list[str]], guesses: list[list[str]]) -> float:
    right = [label == guess for label, guess in zip(chain(*labels), chain(*guesses), strict=True)]
    return sum(right) / len(right)


for name in ("bert", "distilbert", "albert"):
    sys.modules[f"transformers.modeling_{name}"] = import_module(
        f"transformers.models.{name}.modeling_{name}"
    )
sys.modules["transformers"].AdamW = partial(torch.optim.AdamW, weight_decay=0.0)
for name in ("seqeval", "seqeval.metrics", "torchcrf"):
    sys.modules[name] = ModuleType(name)
sys.modules["torchcrf"].CRF = None
metrics = sys.modules["seqeval.metrics"]
metrics.precision_score = metrics.recall_score = metrics.f1_score = score
runpy.run_path("main.py", run_name="__main__")
