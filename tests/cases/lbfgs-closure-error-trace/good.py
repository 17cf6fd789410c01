import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


def make_closure(net, optimizer, errors):
    points = torch.linspace(-1, 1, 128, device=device)[:, None]
    grid = torch.linspace(-1, 1, 4096, device=device)[:, None]
    exact = torch.sin(9 * grid)

    def closure():
        optimizer.zero_grad()
        loss = (net(points) - torch.sin(9 * points)).square().mean()
        loss.backward()
        error = (net(grid) - exact).norm() / exact.norm()
        errors.append(error.item())
        return loss

    return closure


def solve():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(1, 48), nn.Tanh(), nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 1)).to(device)
    optimizer = torch.optim.LBFGS(
        net.parameters(), lr=0.05, max_iter=3, max_eval=4, history_size=8, tolerance_grad=-1, tolerance_change=-1
    )
    errors = []
    closure = make_closure(net, optimizer, errors)
    for _ in range(50):
        optimizer.step(closure)
    print(f"{len(errors)} evaluations, relative error {errors[-1]:.4f}")


solve()
