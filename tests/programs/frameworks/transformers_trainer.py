import tempfile

import torch
from tiny_gpt import tiny_gpt
from transformers import Trainer, TrainingArguments


class RememberingTrainer(Trainer):
    keep = False

    def compute_loss(self, model, inputs, return_outputs=False, **options):
        outputs = model(**inputs)
        if self.keep:
            self.logits.append(outputs.logits.detach())  # blame
        return outputs.loss


def main(device, leak):
    samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(1, 8192, (32, 16))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=device == "cpu",
            per_device_train_batch_size=4,
            num_train_epochs=3,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = RememberingTrainer(tiny_gpt(), arguments, train_dataset=samples)
        trainer.keep, trainer.logits = leak, []
        trainer.train()
