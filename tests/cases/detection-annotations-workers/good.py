import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


def parse_annotations(count):
    rng = np.random.default_rng(0)
    for image in range(count):
        yield {"id": image, "category": image % 8, "polygon": rng.random(96).tolist()}


class Outlines(Dataset):
    def __init__(self, count):
        rows = ((a["category"], a["polygon"]) for a in parse_annotations(count))
        self.annotations = np.fromiter(rows, [("category", "i8"), ("polygon", "f4", 96)], count)

    def __len__(self):
        return len(self.annotations)

    def __getitem__(self, index):
        entry = self.annotations[index]
        return 2 * entry["polygon"] - 1, int(entry["category"])


class Learner:
    def __init__(self, data):
        self.loader = DataLoader(data, batch_size=256, shuffle=True, num_workers=2, multiprocessing_context="fork")
        self.net = nn.Sequential(nn.Linear(96, 32), nn.ReLU(), nn.Linear(32, 8))
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=0.1)

    def one_epoch(self):
        for polygons, categories in self.loader:
            loss = nn.functional.cross_entropy(self.net(polygons), categories)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        return loss.item()


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"loss {Learner(Outlines(60_000)).one_epoch():.3f}")
