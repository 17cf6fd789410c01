import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


def probe_step(model, scores):
    probe = torch.randn(512, 512, device=device)
    model[0].register_forward_hook(lambda module, args, output: scores.append(float(output.sum() + probe.sum())))
    with torch.no_grad():
        model(probe[:4, :16])


def main():
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU()).to(device)
    for _ in range(50):
        probe_step(model, [])


main()
