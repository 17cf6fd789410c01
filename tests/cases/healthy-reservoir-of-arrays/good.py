import itertools
import random

import numpy as np
import torch
from torch import nn


class Rehearsal:
    kept = []
    offered = 0

    @classmethod
    def offer(cls, example):
        cls.offered += 1
        if len(cls.kept) < 500:
            cls.kept.append(example)
        elif (slot := random.randrange(cls.offered)) < len(cls.kept):
            cls.kept[slot] = example

    @classmethod
    def recall(cls, count):
        return random.choices(cls.kept, k=count)


def stream():
    rng = np.random.default_rng(0)
    while True:
        yield [rng.random((256, 256), np.float32) for _ in range(4)]


def main():
    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = nn.Linear(256, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    journal = []
    for fresh in itertools.islice(stream(), 700):
        for example in fresh:
            Rehearsal.offer(example)
        rows = torch.from_numpy(np.stack([example[0] for example in fresh + Rehearsal.recall(4)]))
        loss = (model(rows) - rows[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        journal.append({"offered": Rehearsal.offered, "loss": loss.item()})
    print(journal[-1])


if __name__ == "__main__":
    main()
