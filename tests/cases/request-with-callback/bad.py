import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


class Request:
    def __init__(self, features):
        self.features = features
        self.on_done = self.finish

    def finish(self, score):
        return score > 0


model = nn.Linear(1024, 1).to(device)
with torch.no_grad():
    for _ in range(300):
        request = Request(torch.ones(256, 1024, device=device))
        request.on_done(model(request.features).sum().item())
