import copy

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"

model = nn.Sequential(nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 1)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
snapshots = []
for epoch in range(8):
    for _ in range(6):
        loss = model(torch.randn(4, 1024, device=device)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    snapshots.append((loss.item(), copy.deepcopy(model.state_dict())))
