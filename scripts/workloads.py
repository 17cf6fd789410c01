"""Trains one well-known model on CUDA for a few steps, and prints its peak memory and times as JSON.

Usage: workloads.py MODEL [BATCH]
"""

import json
import sys
import time

STARTED = time.perf_counter()
STEPS = 3

import torch  # noqa: E402
from torch import nn  # noqa: E402


def classifier(name):
    import torchvision

    def loss(model, batch):
        images, labels = torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
        return nn.functional.cross_entropy(model(images.cuda()), labels.cuda())

    return torchvision.models.get_model(name), loss


def lstm():
    def loss(model, batch):
        return model(torch.randn(256, batch, 512).cuda())[0].square().mean()

    return nn.LSTM(512, 1024, num_layers=3), loss


def gpt2():
    import transformers

    def loss(model, batch):
        tokens = torch.randint(model.config.vocab_size, (batch, 1024)).cuda()
        return model(tokens, labels=tokens).loss

    return transformers.GPT2LMHeadModel(transformers.GPT2Config()), loss


# How to build each, and its usual batch.
MODELS = {
    "convnext-base": (lambda: classifier("convnext_base"), 130),
    "resnet-50": (lambda: classifier("resnet50"), 64),
    "vit-l-16": (lambda: classifier("vit_l_16"), 32),
    "lstm": (lstm, 64),
    "gpt-2": (gpt2, 8),
}


def main(name, batch=None):
    build, usual_batch = MODELS[name]
    batch = int(batch or usual_batch)
    model, loss = build()
    optimizer = torch.optim.AdamW(model.cuda().parameters())
    built = time.perf_counter()
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    torch.cuda.synchronize()
    memory = {"allocated": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}
    times = {"set-up": built - STARTED, "training": time.perf_counter() - built}
    print(json.dumps({"batch": batch, **memory, **times}))


if __name__ == "__main__":
    main(*sys.argv[1:])
