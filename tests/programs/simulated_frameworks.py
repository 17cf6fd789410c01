"""Lightning's and transformers' trainers, as people use them. Prints what it saw as JSON."""

import json
import os

import lightning
import torch
import torchmetrics
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(8, 3)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.accuracy(self.net(batch[0]), batch[1])
        self.log("accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


samples = TensorDataset(torch.randn(32, 8), torch.randint(3, (32,)))
loader = DataLoader(samples, batch_size=16, num_workers=1, pin_memory=True)
fit = lightning.Trainer(max_epochs=2, precision="16-mixed", gradient_clip_val=1.0)
fit.fit(Classifier(), loader, loader)

model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2))
tokens = torch.randint(1000, (8, 16))
texts = [{"input_ids": row, "attention_mask": torch.ones_like(row), "labels": row} for row in tokens]
arguments = transformers.TrainingArguments(
    "out",
    per_device_train_batch_size=4,
    num_train_epochs=2,
    bf16=True,
    logging_steps=1,
    eval_strategy="epoch",
)
trainer = transformers.Trainer(model, arguments, train_dataset=texts, eval_dataset=texts)
trainer.train()
generated = [
    model.generate(tokens[:2].cuda(), max_new_tokens=5, pad_token_id=0, **how).shape[1]
    for how in ({}, {"do_sample": True})
]

seen = {
    "devices": [fit.strategy.root_device.type, model.device.type],
    "steps": [fit.global_step, trainer.state.global_step],
    "saved": [os.path.exists(fit.checkpoint_callback.best_model_path), os.listdir("out")],
    "generated": generated,
}
print("\n" + json.dumps(seen))
