from collections import deque

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"

model = nn.Linear(16, 2048).to(device)
optimizer = torch.optim.AdamW(model.parameters())
recent = deque(maxlen=100)


@torch.no_grad()
def evaluate():
    outputs = []
    for _ in range(24):
        outputs.append(model(torch.randn(384, 16, device=device)))
    return torch.cat(outputs).softmax(1).amax().item()


for epoch in range(3):
    for _ in range(20):
        output = model(torch.randn(128, 16, device=device))
        output.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        recent.append(output.detach())
    evaluate()
print(evaluate())
