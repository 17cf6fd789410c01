import torch
from torch.utils.checkpoint import checkpoint


class Tower(torch.nn.Module):
    def __init__(self):
        super().__init__()
        block = [torch.nn.Linear(4096, 2), torch.nn.Tanh(), torch.nn.Linear(2, 4096)]
        self.blocks = torch.nn.ModuleList([torch.nn.Linear(4, 4096), torch.nn.Sequential(*block)])

    def forward(self, hidden):
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False)
        return hidden


def main(device, leak):
    model, drift = Tower().to(device), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(24):
        inputs = torch.randn(128, 4, device=device)
        model(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.set_grad_enabled(leak):
            drift += model(inputs).mean()  # blame
