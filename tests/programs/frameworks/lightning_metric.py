"""The holder is inside torchmetrics: a metric that is updated and never reset."""

import lightning
import torch
import torchmetrics
from torch.utils.data import DataLoader, TensorDataset


class Spread(lightning.Callback):
    def __init__(self, reset):
        self.metric, self.reset = torchmetrics.CatMetric(nan_strategy="disable"), reset

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.metric.update(outputs["scores"])  # blame

    def on_train_epoch_end(self, trainer, module):
        if self.reset:
            self.metric.reset()


class Ranker(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 4096)

    def training_step(self, batch, index):
        scores = self.net(batch[0])
        return {"loss": scores.square().mean(), "scores": scores.detach()}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def main(device, leak):
    trainer = lightning.Trainer(
        accelerator=device,
        devices=1,
        max_epochs=3,
        callbacks=[Spread(reset=not leak)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Ranker(), DataLoader(TensorDataset(torch.randn(8 * 128, 4)), batch_size=128))
