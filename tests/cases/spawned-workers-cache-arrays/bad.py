import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset


class Slices(Dataset):
    def __init__(self):
        self.cache = {}

    def __len__(self):
        return 480

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = np.ones((256, 256), np.float32)
        return torch.from_numpy(self.cache[index][:8].copy())


if __name__ == "__main__":
    loader = DataLoader(Slices(), batch_size=8, num_workers=1, multiprocessing_context="spawn")
    for epoch in range(2):
        print(sum(batch.sum().item() for batch in loader))
