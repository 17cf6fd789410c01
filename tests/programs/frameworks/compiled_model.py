import torch
import torch._dynamo


def main(device, leak):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4096), torch.nn.Tanh()).to(device)
    # The default backend runs a C++ compiler for most of a minute; this one builds the same autograd node.
    compiled = torch.compile(model, backend="aot_eager")
    optimizer, history = torch.optim.SGD(model.parameters(), lr=0.01), []
    for _ in range(24):
        outputs = compiled(torch.randn(128, 4, device=device))
        outputs.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if leak:
            history.append(outputs.detach())  # blame
