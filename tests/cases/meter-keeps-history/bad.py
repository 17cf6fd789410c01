import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


class Meter:
    def __init__(self):
        self.sum, self.count = 0, 0

    def update(self, value, count):
        self.sum += value * count
        self.count += count


def validate(model):
    meter = Meter()
    for _ in range(30):
        x = torch.randn(256, 32, device=device)
        loss = model(x).square().mean()
        meter.update(loss, len(x))
    return float(meter.sum.detach()) / meter.count


model = nn.Sequential(nn.Linear(32, 2048), nn.Tanh(), nn.Linear(2048, 1)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for epoch in range(3):
    for _ in range(10):
        optimizer.zero_grad()
        model(torch.randn(256, 32, device=device)).square().mean().backward()
        optimizer.step()
    validate(model)
