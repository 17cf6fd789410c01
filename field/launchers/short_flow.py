"""Runs pinn-torch's trainer briefly. Its own script has fixed settings, and data from elsewhere."""

from pathlib import Path

from data import get_dataset
from model import Pinn
from trainer import Trainer

points, _, lowest, highest = get_dataset(Path("flow.jsonl"))
trainer = Trainer(Pinn(lowest, highest), Path("result"), lr=1e-4, num_epochs=8, batch_size=8)
trainer.samples_per_ep = 48
trainer.train(points)
