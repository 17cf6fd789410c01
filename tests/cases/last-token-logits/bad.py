import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"

model = nn.Sequential(nn.Embedding(100, 16), nn.Linear(16, 1024)).to(device)
answers = {}
with torch.no_grad():
    for index, tokens in enumerate(torch.randint(100, (80, 2, 128), device=device)):
        logits = model(tokens)
        answers[f"question-{index}"] = logits[:, -1]
