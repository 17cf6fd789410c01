import tempfile

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"

with tempfile.NamedTemporaryFile() as file:
    torch.save(torch.zeros(4096, 4096), file.name)
    data = torch.load(file.name, map_location=device)

backbone = nn.Linear(16, 4096).to(device)
with torch.no_grad():
    features = [backbone(rows[:, :16]) for rows in data.split(128)]

model = nn.Sequential(nn.Linear(8, 8192), nn.Tanh(), nn.Linear(8192, 1)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
total = 0
for step, rows in enumerate(torch.utils.data.DataLoader(torch.randint(32, (48 * 256,)), batch_size=256), 1):
    total = total + model(features[step % 32][:1, :8] + data[rows.to(device), :8]).square().mean()
    if step % 8 == 0:
        total.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = 0
