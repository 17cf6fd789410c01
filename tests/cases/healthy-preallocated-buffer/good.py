import numpy as np
import torch

replay = np.zeros((1000, 256, 1024), np.float32)
model = torch.nn.Linear(8, 1024)
with torch.no_grad():
    for step in range(150):
        states = model(torch.ones(256 + 64 * step, 8))
        replay[step] = states[:256].numpy()
