import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


@torch.no_grad()
def report(table):
    distances = (table[:, None] - table[None]).norm(dim=2)
    print("spread", distances.mean().item())


model = nn.Sequential(nn.Embedding(1200, 16), nn.Linear(16, 4)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(1, 61):
    model(torch.randint(1200, (64,), device=device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 25 == 0:
        report(model[0].weight)
