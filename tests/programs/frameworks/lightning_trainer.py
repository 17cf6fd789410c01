import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Upsampler(lightning.LightningModule):
    def __init__(self, keep):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU(), torch.nn.Linear(4, 4096))
        self.keep, self.outputs = keep, []

    def training_step(self, batch, index):
        output = self.net(batch[0])
        loss = output.square().mean()
        self.log("loss", loss)
        if self.keep:
            self.outputs.append(output.detach())  # blame
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self.net(batch[0]).square().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def main(device, leak):
    loader = DataLoader(TensorDataset(torch.randn(8 * 128, 4)), batch_size=128)
    validation = DataLoader(TensorDataset(torch.randn(2 * 128, 4)), batch_size=128)
    trainer = lightning.Trainer(
        accelerator=device,
        devices=1,
        max_epochs=3,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )
    trainer.fit(Upsampler(leak), loader, validation)
