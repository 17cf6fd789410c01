import torch
from tiny_gpt import tiny_gpt


def main(device, leak):
    model, answers = tiny_gpt().to(device).eval(), []
    for prompts in torch.randint(1, 8192, (24, 16, 4)):
        result = model.generate(
            prompts.to(device), max_new_tokens=4, return_dict_in_generate=True, output_logits=True
        )
        if leak:
            answers.append(result)  # blame
