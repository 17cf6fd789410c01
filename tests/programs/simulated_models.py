"""Plain training loops for well-known models. Prints what it saw as JSON."""

import json
from pathlib import Path

import torch
import torchvision
import transformers
from torch import nn

operators = set()


def train(build, loss_of):
    with torch.device("cuda"):
        model = build()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        loss = loss_of(model)
        note_operators(loss.grad_fn)
        peak = torch.cuda.memory_allocated()
        loss.backward()
        optimizer.step()
        loss.item()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    return weights, torch.cuda.memory_allocated(), peak


def note_operators(root):
    waiting, visited = [root], set()
    while waiting:
        if (node := waiting.pop()) and node not in visited:
            visited.add(node)
            operators.add(node.name())
            waiting.extend(parent for parent, _ in node.next_functions)


def classify(model):
    images, labels = torch.randn(8, 3, 224, 224).cuda(), torch.randint(1000, (8,)).cuda()
    return nn.functional.cross_entropy(model(images), labels)


def predict_text(model):
    tokens = torch.randint(50_000, (4, 512)).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        return model(tokens, labels=tokens).loss


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


card = torch.cuda.get_device_properties(0)
seen = {"card": [card.name, card.major, card.minor, card.total_memory]}
seen["models"] = {
    "resnet": train(torchvision.models.resnet50, classify),
    "vit": train(torchvision.models.vit_l_16, classify),
    "lstm": train(
        lambda: nn.LSTM(512, 1024, 2, dropout=0.1, bidirectional=True),
        lambda model: model(torch.randn(200, 32, 512).cuda())[0].sum(),
    ),
    "gpt2": train(lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config()), predict_text),
}
seen["operators"] = sorted(operators)

block = torch.ones(256 << 20, dtype=torch.uint8)
before = resident()
filled = [torch.zeros(30 << 30, dtype=torch.uint8, device="cuda"), [block.cuda() for _ in range(128)]]
seen["host growth"] = resident() - before
seen["peak"] = torch.cuda.max_memory_allocated()
print(json.dumps(seen))
