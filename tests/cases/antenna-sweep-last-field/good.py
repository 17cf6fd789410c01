import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
SIDE = 6000


class Surrogate(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Linear(3, SIDE)
        self.columns = nn.Linear(3, SIDE)

    def forward(self, design):
        return torch.outer(self.rows(design), self.columns(design))


class Solver:
    def __init__(self, surrogate):
        self.surrogate = surrogate
        self.field = None

    @torch.no_grad()
    def solve(self, design):
        self.field = None
        self.field = self.surrogate(design)
        return self

    @property
    def hotspot(self):
        return self.field[::8].amax().item()


def search(solver, budget):
    return min(solver.solve(torch.randn(3, device=device)).hotspot for _ in range(budget))


if __name__ == "__main__":
    torch.manual_seed(0)
    print("coolest design", search(Solver(Surrogate().to(device)), 32))
