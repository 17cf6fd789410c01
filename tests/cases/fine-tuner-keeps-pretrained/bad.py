import tempfile
from pathlib import Path

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
ENTITIES, WIDTH = 160_000, 256


def publish(path):
    torch.save({"weights": {"weight": torch.full((ENTITIES, WIDTH), 0.01)}, "config": {"margin": 0.5}}, path)


class FineTuner:
    def __init__(self):
        self.entities = nn.Embedding.from_pretrained(torch.empty(ENTITIES, WIDTH, device=device))
        self.relation = nn.Linear(WIDTH, WIDTH, device=device)
        self.optimizer = torch.optim.Adam(self.relation.parameters())

    def warm_start(self, path):
        self.pretrained = torch.load(path, map_location=device)
        self.entities.load_state_dict(self.pretrained["weights"])

    def train_step(self):
        heads, tails = self.entities(torch.randint(ENTITIES, (2, 128), device=device))
        distance = (self.relation(heads) - tails).norm(dim=1)
        loss = (distance - self.pretrained["config"]["margin"]).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()


def main():
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.pt")
        publish(path)
        tuner = FineTuner()
        tuner.warm_start(path)
    for step in range(240):
        loss = tuner.train_step()
        if step % 60 == 0:
            print(step, f"{loss:.4f}")


if __name__ == "__main__":
    main()
