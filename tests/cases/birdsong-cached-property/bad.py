import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, RandomSampler


@dataclass
class Recording:
    number: int
    species: int

    @functools.cached_property
    def waveform(self):
        return np.random.default_rng(self.number).standard_normal(65_536, dtype=np.float32)


class Birdsong(Dataset):
    def __init__(self, count):
        self.recordings = [Recording(n, n % 6) for n in range(count)]

    def __len__(self):
        return len(self.recordings)

    def __getitem__(self, index):
        recording = self.recordings[index]
        envelope = recording.waveform.reshape(64, -1).std(axis=1)
        return torch.from_numpy(envelope), recording.species


def epochs(loader, count):
    for _ in range(count):
        yield from loader


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    songs = Birdsong(8000)
    loader = DataLoader(
        songs,
        batch_size=4,
        sampler=RandomSampler(songs, num_samples=160),
        num_workers=1,
        persistent_workers=True,
        multiprocessing_context="spawn",
    )
    model = nn.Linear(64, 6)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for envelopes, species in epochs(loader, 7):
        loss = nn.functional.cross_entropy(model(envelopes), species)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
