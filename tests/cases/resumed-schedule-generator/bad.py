import tempfile
from pathlib import Path

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
WORDS = 280_000


def build():
    words = nn.Embedding(WORDS, 128).requires_grad_(False)
    return nn.Sequential(words, nn.Flatten(), nn.Linear(4 * 128, 1))


class Store:
    def __init__(self, folder):
        self.path = Path(folder, "latest.pt")

    def write(self, model, done):
        torch.save({"weights": model.state_dict(), "done": done}, self.path)

    def read(self):
        return torch.load(self.path, map_location=device)


def remaining_steps(store, model, total):
    snapshot = store.read()
    model.load_state_dict(snapshot["weights"])
    for step in range(snapshot["done"], total):
        yield step, 0.01 * (1 - step / total)


def main(folder):
    torch.manual_seed(0)
    store = Store(folder)
    model = build().to(device)
    store.write(model, 100)
    optimizer = torch.optim.SGD(model[2].parameters(), lr=0.01)
    for step, rate in remaining_steps(store, model, 400):
        optimizer.param_groups[0]["lr"] = rate
        phrases = torch.randint(WORDS, (128, 4), device=device)
        loss = (model(phrases) - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0:
            print(f"step {step} loss {loss.item():.4f}")


with tempfile.TemporaryDirectory() as folder:
    main(folder)
