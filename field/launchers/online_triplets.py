"""Trains siamese-triplet's embedding with online mining. The repository has notebooks, and no script."""

import torch
from datasets import BalancedBatchSampler
from losses import OnlineTripletLoss
from metrics import AverageNonzeroTripletsMetric
from networks import EmbeddingNet
from torch.utils.data import DataLoader
from torchvision.datasets import MNIST
from torchvision.transforms import ToTensor
from trainer import fit
from utils import RandomNegativeTripletSelector


def balanced(train: bool) -> DataLoader:
    digits = MNIST("data", train=train, transform=ToTensor())
    return DataLoader(digits, batch_sampler=BalancedBatchSampler(digits.targets, n_classes=10, n_samples=12))


model = EmbeddingNet()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
fit(
    balanced(train=True),
    balanced(train=False),
    model,
    OnlineTripletLoss(1.0, RandomNegativeTripletSelector(1.0)),
    optimizer,
    torch.optim.lr_scheduler.StepLR(optimizer, step_size=8),
    n_epochs=4,
    cuda=False,
    log_interval=7,
    metrics=[AverageNonzeroTripletsMetric()],
)
