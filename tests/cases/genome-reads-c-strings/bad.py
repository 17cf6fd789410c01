import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import nn

libc = ctypes.CDLL(None)


def bind(name, result, *arguments):
    function = getattr(libc, name)
    function.restype, function.argtypes = result, arguments
    return function


copy_prefix = bind("strndup", ctypes.c_char_p, ctypes.c_char_p, ctypes.c_size_t)


class Genome:
    def __init__(self):
        self.bases = np.random.default_rng(0).choice(np.frombuffer(b"ACGT", np.uint8), 400_000).tobytes()

    def region(self, start, length):
        return copy_prefix(self.bases[start : start + length + 1], length)

    def composition(self, start):
        sampled = self.region(start, 90_000)[::64]
        return [sampled.count(base) / len(sampled) for base in b"ACGT"]


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    genome = Genome()
    model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.Adam(model.parameters())
    with ThreadPoolExecutor(2) as pool:
        for step in range(320):
            starts = torch.randint(300_000, (8,)).tolist()
            shares = torch.tensor(list(pool.map(genome.composition, starts)))
            loss = (model(shares).squeeze(1) - shares[:, 1:3].sum(1)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    print(f"loss {loss.item():.6f}")


if __name__ == "__main__":
    main()
