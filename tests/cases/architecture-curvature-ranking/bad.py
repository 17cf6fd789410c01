import functools

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


class Proxy:
    def __init__(self):
        self.x = torch.randn(16, 512, device=device)
        self.y = torch.randn(16, 1, device=device)

    def objective(self, network):
        return (network(self.x) - self.y).square().mean()

    def __call__(self, gain):
        network = nn.Sequential(nn.Linear(512, 1024), nn.Tanh(), nn.Linear(1024, 1)).to(device)
        nn.init.xavier_uniform_(network[0].weight, gain)
        return self.score(network)


class Curvature(Proxy):
    def slopes(self, network):
        self.objective(network).backward(create_graph=True)
        return [weight.grad for weight in network.parameters()]

    def score(self, network):
        steepness = sum(slope.square().sum() for slope in self.slopes(network))
        bends = torch.autograd.grad(steepness, list(network.parameters()))
        return sum(bend.norm().item() for bend in bends)


def main():
    torch.manual_seed(0)
    score = functools.lru_cache(maxsize=None)(Curvature().__call__)
    best = min((0.2 + n / 40 for n in range(70)), key=score)
    print(f"flattest at gain {best:.3f}: {score(best):.3f}")


if __name__ == "__main__":
    main()
