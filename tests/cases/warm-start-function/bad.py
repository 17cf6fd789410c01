import tempfile

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


def train(path):
    model = nn.Sequential(nn.Embedding(100_000, 128).requires_grad_(False), nn.Linear(128, 1)).to(device)
    saved = torch.load(path, map_location=device)
    model[0].load_state_dict(saved)
    optimizer = torch.optim.SGD(model[1].parameters(), lr=0.1)
    for _ in range(40):
        model(torch.randint(100_000, (32,), device=device)).square().mean().backward()
        optimizer.step()


with tempfile.NamedTemporaryFile() as file:
    torch.save({"weight": torch.zeros(100_000, 128)}, file.name)
    train(file.name)
