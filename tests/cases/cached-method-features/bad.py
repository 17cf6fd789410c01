import functools

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


class Searcher:
    def __init__(self):
        self.net = nn.Linear(8, 512).to(device)

    @functools.lru_cache(maxsize=None)
    @torch.no_grad()
    def embed(self, query):
        return self.net(torch.full((256, 8), float(query), device=device))


searcher, total, query = Searcher(), 0.0, 0
while query < 120:
    total += searcher.embed(query).mean().item()
    query += 1
