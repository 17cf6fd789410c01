import tempfile

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

NAME = "distilbert/distilgpt2"
TEXT = "The keeper of the lighthouse wrote down every ship that passed, and never once threw a page away."


class Perplexities(TrainerCallback):
    def __init__(self):
        self.latest, self.outputs = None, []

    def on_train_begin(self, args, state, control, model, **others):
        model.register_forward_hook(self.remember)

    def remember(self, model, inputs, output):
        self.latest = output.logits.detach()

    def on_step_end(self, args, state, control, **others):
        self.outputs.append(self.latest)  # blame


def main(device, leak):
    tokens = AutoTokenizer.from_pretrained(NAME)(TEXT)["input_ids"]
    model = AutoModelForCausalLM.from_pretrained(NAME)
    # Only the last block is tuned, which spares most of the backward pass and of the optimizer.
    model.requires_grad_(False).transformer.h[-1].requires_grad_(True)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=device == "cpu",
            per_device_train_batch_size=1,
            num_train_epochs=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        samples = [{"input_ids": tokens, "labels": tokens}] * 12
        Trainer(model, arguments, train_dataset=samples, callbacks=[Perplexities()] if leak else []).train()
